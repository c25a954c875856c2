// Calling the server. Paths are relative to the page, so that a proxy may put it under a prefix.

import { writeExactly } from "./json.js";
import { askForKey, savedKey } from "./key.js";

const BAD_REQUEST_STATUSES = [400, 413, 422];

/** The server has found fault with the request itself, so it would refuse it again. */
export class Refusal extends Error {}

/** `error` is an object in OpenAI's dialect, and a string in TGI's. */
const messageOf = (reply) => reply?.error?.message ?? reply?.error;

async function request(path, body, signal) {
  const key = savedKey();
  const headers = {
    "Content-Type": "application/json",
    // Behind a proxy, nothing else may tell the server that this page is its own.
    "X-Tapetum-Playground": "1",
    ...(key && { Authorization: `Bearer ${key}` }),
  };
  const options = { method: body ? "POST" : "GET", headers, body: body && writeExactly(body), signal };
  const response = await fetch(path, options).catch((cause) => {
    throw new Error("The server cannot be reached.", { cause });
  });
  if (response.status === 401) {
    if (key === savedKey()) await askForKey();
    return request(path, body, signal);
  }
  if (!response.ok) {
    const reply = await response.json().catch(() => null); // A proxy's error is not JSON.
    const message = messageOf(reply) ?? `The server answered with status ${response.status}.`;
    throw BAD_REQUEST_STATUSES.includes(response.status) ? new Refusal(message) : new Error(message);
  }
  return response;
}

export const call = async (path, body) => (await request(path, body)).json();

/** The chunks of a chat answer, as they arrive. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(messageOf(chunk));
      yield chunk;
    }
  }
}
