// Chat bodies, from turns and the settings. A turn is `{role, text, attachments}`, and an answer also has `reasoning`.

import { chosenBudget } from "./budget.js";
import { byId } from "./dom.js";
import { responseFormat } from "./schema.js";
import { numberIn } from "./settings.js";

const LIKELIEST_TOKENS = 3;

export const picturePart = (url) => ({ type: "image_url", image_url: { url } });

function part({ kind, name, url }) {
  if (url === undefined) throw new Error(`The browser no longer has ${name}. Start a new chat.`);
  if (kind === "file") return { type: "file", file: { filename: name, file_data: url } };
  if (kind === "video") return { type: "video_url", video_url: { url } };
  return picturePart(url);
}

/** In TGI's dialect the server would fetch an `![](URL)` that a model wrote, so no one part may hold all of it. */
const textParts = (text) => text.split(/(?<=!\[\])(?=\()/).map((piece) => ({ type: "text", text: piece }));

function message({ role, text, reasoning, attachments = [] }) {
  const parts = [...attachments.map(part), ...(text ? textParts(text) : [])];
  const isPlainText = attachments.length === 0 && parts.length <= 1;
  return { role, content: isPlainText ? text : parts, reasoning: reasoning || undefined };
}

function mediaKwargs() {
  const pages = byId("pages").value.trim();
  const fps = numberIn("fps");
  if (!pages && fps === undefined) return undefined;
  return { ...(pages && { pdf: { pages } }), ...(fps !== undefined && { video: { fps } }) };
}

function templateKwargs() {
  const reasoning = byId("reasoning").value;
  return reasoning ? { enable_thinking: reasoning === "on" } : undefined;
}

/** The fields that decide the prompt. Those that are `undefined` are not sent. */
export function promptBody(turns) {
  const messages = turns.map(message);
  const system = byId("system").value;
  if (system.trim()) messages.unshift(message({ role: "system", text: system }));
  // The slider is hidden without a picture or a page, and must then have no effect.
  const hasPictures = turns.some((turn) => turn.attachments.some(({ kind }) => kind !== "video"));
  return {
    model: byId("model").value,
    messages,
    max_image_tokens: hasPictures ? chosenBudget() : undefined,
    media_io_kwargs: mediaKwargs(),
    chat_template_kwargs: templateKwargs(),
  };
}

export function chatBody(turns) {
  return {
    ...promptBody(turns),
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    response_format: responseFormat(byId("schema").value),
    ...(byId("confidence").checked && { logprobs: true, top_logprobs: LIKELIEST_TOKENS }),
  };
}
