// Chat bodies, from turns and the settings. A turn is `{role, text, pictures}`.

import { chosenBudget } from "./budget.js";
import { byId } from "./dom.js";

const LIKELIEST_TOKENS = 3;

function part({ kind, name, url }) {
  if (kind === "file") return { type: "file", file: { filename: name, file_data: url } };
  if (kind === "video") return { type: "video_url", video_url: { url } };
  return { type: "image_url", image_url: { url } };
}

function message({ role, text, pictures }) {
  const parts = pictures.map(part);
  return { role, content: parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text };
}

function numberIn(id) {
  const { value, valueAsNumber } = byId(id);
  return value === "" ? undefined : valueAsNumber;
}

function mediaKwargs() {
  const pages = byId("pages").value.trim();
  const fps = numberIn("fps");
  if (!pages && fps === undefined) return undefined;
  return { ...(pages && { pdf: { pages } }), ...(fps !== undefined && { video: { fps } }) };
}

function responseFormat() {
  const text = byId("schema").value;
  if (!text.trim()) return undefined;
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(text) } };
  } catch (cause) {
    throw new Error(`The schema is not JSON: ${cause.message}`, { cause });
  }
}

/** The fields that decide the prompt. Those that are `undefined` are not sent. */
export function promptBody(turns) {
  const system = byId("system").value;
  return {
    model: byId("model").value,
    messages: [...(system.trim() ? [{ role: "system", content: system }] : []), ...turns.map(message)],
    max_image_tokens: chosenBudget(),
    media_io_kwargs: mediaKwargs(),
  };
}

export function chatBody(turns) {
  return {
    ...promptBody(turns),
    temperature: numberIn("temperature"),
    max_tokens: numberIn("max-tokens"),
    response_format: responseFormat(),
    ...(byId("confidence").checked && { logprobs: true, top_logprobs: LIKELIEST_TOKENS }),
  };
}
