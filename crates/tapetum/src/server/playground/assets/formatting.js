// An answer's text as elements. It is JSON, DocTags or else Markdown, and none of it is ever parsed as HTML.

import { call } from "./api.js";
import { formatDocTags, isDocTags } from "./doctags.js";
import { byId, html } from "./dom.js";
import { parseExactly, writeExactly } from "./json.js";

const startsAsJson = (text) => /^\s*(\[\s*)?\{\s*"/.test(text);

/** An answer that is unfinished, or is not JSON after all, is shown as it is. */
function indented(text) {
  try {
    return writeExactly(parseExactly(text));
  } catch {
    return text.trim();
  }
}

/** The server chooses the tags and attributes, from a list of its own. */
const build = (node) => (typeof node === "string" ? node : html(node.tag, node.attributes, ...node.children.map(build)));

async function formatMarkdown(text) {
  // A request that names no model would make the server load its first one.
  const { blocks } = await call("ui/markdown", { model: byId("model").value, text });
  return blocks.map(build);
}

/** `isJson` says that a schema was sent. */
export async function format(text, isJson) {
  if (isJson || startsAsJson(text)) return [html("pre", {}, indented(text))];
  const blocks = isDocTags(text) ? formatDocTags(text) : await formatMarkdown(text);
  for (const block of blocks) block.dir = "auto";
  return blocks;
}
