// Starts the page, and says what each control does.

import { Answer } from "./answer.js";
import { call, streamChat } from "./api.js";
import { hideBudget, onBudgetChange, restoreBudgets, savedBudgets } from "./budget.js";
import { copyText } from "./clipboard.js";
import * as composer from "./composer.js";
import * as conversation from "./conversation.js";
import { byId } from "./dom.js";
import { savedKey } from "./key.js";
import { Preview } from "./preview.js";
import { attempt, clearProblem, showProblem } from "./problem.js";
import { chatBody } from "./request.js";
import { restoreSettings, savedSettings } from "./settings.js";
import { KEY_VARIABLE, asCurl, asPython } from "./snippets.js";
import { loadState, saveState } from "./storage.js";

const { message } = composer;
const { turns } = conversation;
const preview = new Preview(() => turns);

/** The AbortController of the question that is on its way or being answered. */
let asking = null;

function setAsking(controller) {
  asking = controller;
  if ([byId("send"), byId("stop")].includes(document.activeElement)) message.focus();
  byId("send").disabled = controller !== null;
  byId("stop").hidden = controller === null;
}

function save() {
  try {
    const model = byId("model").value;
    saveState({ model, settings: savedSettings(), budgets: savedBudgets(), turns, draft: composer.savedDraft() });
    clearProblem("storage");
  } catch {
    showProblem("storage", "The browser has no room to keep this conversation, so a reload would lose its end.");
  }
}

/** Nothing came of the last question, so it goes back to be edited. */
function takeBackQuestion() {
  const question = turns.at(-2);
  conversation.removeLastExchange();
  composer.giveBack(question);
  preview.redraw();
}

async function waitForFiles(signal) {
  message.readOnly = true;
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  await Promise.race([preview.settle(), stopped]);
  message.readOnly = false;
}

async function ask(signal) {
  const question = composer.draft();
  const body = chatBody([...turns, question]);
  const answer = new Answer({ isJson: body.response_format !== undefined, pictures: preview.latestPictures() });
  composer.clearDraft();
  conversation.addExchange(question, answer);
  save();
  try {
    for await (const chunk of streamChat(body, signal)) answer.take(chunk);
    answer.end();
  } catch (error) {
    answer.end(signal.aborted ? "stopped" : "failed");
    if (answer.isEmpty && turns.includes(answer)) takeBackQuestion();
    if (!signal.aborted) throw error;
  }
}

async function send() {
  if (asking || !composer.hasDraft()) return;
  const knownRefusals = composer.refusedFiles().length;
  setAsking(new AbortController());
  const { signal } = asking;
  try {
    if (preview.isPending) await waitForFiles(signal);
    if (signal.aborted || !composer.hasDraft()) return;
    const { attachments, leftOut } = composer.draft();
    if (leftOut.length > 0 && attachments.length === 0) throw new Error("Remove what was left out to ask without it.");
    if (leftOut.length > knownRefusals) throw new Error("Send again to ask without what was left out.");
    await ask(signal);
  } finally {
    setAsking(null);
    preview.recount();
    save();
  }
}

function newChat() {
  asking?.abort();
  conversation.clearConversation();
  preview.redraw();
  save();
  message.focus();
}

async function copyRequest(language, write) {
  const status = byId("copied");
  const draft = composer.draft();
  const copied = composer.hasDraft() || turns.length === 0 ? [...turns, draft] : turns.slice(0, -1);
  const needsKey = savedKey() !== null;
  await Promise.all(draft.attachments.map(({ whenRead }) => whenRead));
  try {
    const code = write(new URL("v1", location.href).href, chatBody(copied), needsKey);
    if (!copyText(code)) throw new Error("The browser did not allow the copy.");
    status.textContent = `Copied as ${language}.${needsKey ? ` It reads the key from ${KEY_VARIABLE}.` : ""}`;
  } catch (error) {
    status.textContent = error.message;
  }
}

function readFilesAgain() {
  clearProblem("action");
  composer.eraseDrawings();
  preview.redraw();
}

async function filesChanged() {
  preview.redraw();
  await Promise.all(composer.draft().attachments.map(({ whenRead }) => whenRead));
  save();
}

function listen() {
  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(send);
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    attempt(send);
  });
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !byId("viewer").open) asking?.abort();
  });
  byId("stop").addEventListener("click", () => asking?.abort());
  byId("new-chat").addEventListener("click", () => attempt(newChat));
  byId("copy-curl").addEventListener("click", () => copyRequest("curl", asCurl));
  byId("copy-python").addEventListener("click", () => copyRequest("Python", asPython));
  byId("model").addEventListener("change", () => {
    hideBudget();
    readFilesAgain();
  });
  for (const id of ["pages", "fps"]) byId(id).addEventListener("change", readFilesAgain);
  for (const field of [message, byId("system"), byId("reasoning")]) {
    // While an answer streams the conversation is not whole, and its end brings a count anyway.
    field.addEventListener("input", () => asking || preview.recount());
  }
  onBudgetChange(() => preview.redraw());
  composer.onFilesChange(filesChanged);
  // A phone may drop a hidden tab with no further event.
  for (const type of ["pagehide", "visibilitychange"]) addEventListener(type, save);
  byId("send").disabled = false;
}

function restore(state) {
  byId("model").replaceChildren(new Option(state.model, state.model));
  restoreSettings(state.settings);
  restoreBudgets(state.budgets);
  conversation.restoreConversation(state.turns);
  composer.giveBack(conversation.restoreQuestion(state.draft));
  if (turns.at(-1)?.isEmpty) takeBackQuestion();
}

async function listModels() {
  const menu = byId("model");
  const { data } = await call("v1/models");
  menu.replaceChildren(...data.map(({ id }) => new Option(id, id, false, id === menu.value)));
  preview.redraw();
}

await attempt(async () => {
  const state = await loadState();
  if (state) restore(state);
});
listen();
listModels().catch((error) => showProblem("action", error.message));
