// The box that says what went wrong.

import { byId } from "./dom.js";

const messages = new Map();

/** `source` names what failed, so that the success of something else does not wipe the message. */
export function showProblem(source, message) {
  messages.set(source, message);
  const text = [...new Set(messages.values())].filter(Boolean).join("\n");
  // A screen reader announces every change.
  if (byId("problem").textContent !== text) byId("problem").textContent = text;
}

export const clearProblem = (source) => showProblem(source, "");

/** Runs an action of the user's, and shows why it failed. */
export async function attempt(action) {
  clearProblem("action");
  try {
    await action();
  } catch (error) {
    showProblem("action", error.message);
  }
}
