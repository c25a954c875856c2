// The bar of the context that the prompt uses.

import { byId, grouped } from "./dom.js";

const bar = byId("context-bar");

export function hideContext() {
  byId("context").classList.add("unknown");
}

/** `used` and `ofPictures` are tokens, and the limits are fields of a preview. */
export function showContext(used, ofPictures, { max_model_len: context, max_prompt_tokens: longestPrompt }) {
  // A prompt always leaves one token of the context for its answer. A lower limit is `--max-input-tokens`.
  const limit = longestPrompt < context - 1 ? longestPrompt : context;
  const isFull = used > longestPrompt;
  const text = `${grouped(used)} of ${grouped(limit)} tokens${isFull ? ": too long" : ""}`;
  const share = (tokens) => `${(100 * tokens) / Math.max(limit, used)}%`;
  bar.querySelector(".of-pictures").style.width = share(ofPictures);
  bar.querySelector(".of-text").style.width = share(used - ofPictures);
  Object.assign(bar, { ariaValueNow: Math.min(used, limit), ariaValueMax: limit, ariaValueText: text });
  bar.title = `Pictures ${grouped(ofPictures)}, text ${grouped(used - ofPictures)}`;
  byId("context").classList.remove("unknown");
  byId("context").classList.toggle("full", isFull);
  byId("context-text").textContent = text;
}
