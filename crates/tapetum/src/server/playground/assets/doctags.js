// DocTags, in which granite-docling writes a page, and the OTSL tables that it and PaddleOCR-VL write.

import { html } from "./dom.js";

/** The element and the class that show each tag. Any tag that is not here stays text. */
const BLOCKS = {
  doctag: ["div"],
  title: ["h3"],
  section_header_level_0: ["h3"],
  section_header_level_1: ["h4"],
  section_header_level_2: ["h5"],
  section_header_level_3: ["h6"],
  section_header_level_4: ["h6"],
  section_header_level_5: ["h6"],
  text: ["p"],
  paragraph: ["p"],
  reference: ["p"],
  caption: ["p", "minor"],
  footnote: ["p", "minor"],
  page_header: ["p", "minor"],
  page_footer: ["p", "minor"],
  checkbox_selected: ["p", "checked"],
  checkbox_unselected: ["p", "unchecked"],
  code: ["pre"],
  formula: ["pre"],
  unordered_list: ["ul"],
  ordered_list: ["ol"],
  list_item: ["li"],
  otsl: ["div"],
  document_index: ["div"],
  inline: ["div"],
  form: ["div"],
  key_value_region: ["div"],
  picture: ["div", "picture-place"],
  chart: ["div", "picture-place"],
};

/** A model in a loop may open tags without end. */
const MAX_DEPTH = 16;

const BLOCK_TAG = new RegExp(`(</?(?:${Object.keys(BLOCKS).join("|")}|page_break)>)`);
const CELL_TAG = /<(fcel|ecel|ched|rhed|srow|lcel|ucel|xcel)>/;
/** A box's coordinates, and the language of a piece of code. */
const UNSHOWN_TAGS = /<loc_\d+>|<_[\w#+]+_>/g;

export const isDocTags = (text) => /^\s*(<(doctag|otsl|fcel|ecel|ched)>|(<\w+>)*<loc_\d+>)/.test(text);

/** Gives a row's `[kind, text]` pairs. Splitting at a group keeps what it matched. */
function cellsOf(row) {
  const [, ...parts] = row.split(CELL_TAG);
  const cells = [];
  for (let index = 0; index < parts.length; index += 2) cells.push([parts[index], parts[index + 1].trim()]);
  return cells;
}

/** `lcel` continues the cell on its left, `ucel` the one above, and `xcel` both. */
function formatTable(text) {
  const table = html("table");
  let above = [];
  for (const cells of text.split("<nl>").map(cellsOf).filter((cells) => cells.length > 0)) {
    const row = table.insertRow();
    const placed = [];
    for (const [column, [kind, content]] of cells.entries()) {
      const continued = { lcel: placed.at(-1), ucel: above[column], xcel: above[column] }[kind];
      if (continued && kind === "lcel") continued.colSpan += 1;
      if (continued && kind === "ucel") continued.rowSpan += 1;
      const isHeader = ["ched", "rhed", "srow"].includes(kind);
      placed.push(continued ?? row.appendChild(html(isHeader ? "th" : "td", {}, content)));
    }
    above = placed;
  }
  return table;
}

/** Whatever comes before a table's first cell is text. */
function formatContent(content) {
  const start = content.search(CELL_TAG);
  return start < 0 ? [content] : [content.slice(0, start).trim(), formatTable(content.slice(start))];
}

/** Tags that are still open, as they are while the answer streams, end with the text. */
export function formatDocTags(text) {
  const open = [{ node: html("div") }];
  for (const [index, part] of text.replace(UNSHOWN_TAGS, "").split(BLOCK_TAG).entries()) {
    const { node: parent } = open.at(-1);
    const isTag = index % 2 === 1;
    if (!isTag) {
      if (part.trim()) parent.append(...formatContent(part.trim()));
      continue;
    }
    const name = part.replace(/[</>]/g, "");
    if (part.startsWith("</")) {
      const depth = open.findLastIndex((block) => block.name === name);
      if (depth > 0) open.length = depth;
    } else if (name === "page_break") {
      parent.append(html("hr"));
    } else if (open.length < MAX_DEPTH) {
      const [tag, className] = BLOCKS[name];
      open.push({ name, node: parent.appendChild(html(tag, className && { class: className })) });
    }
  }
  return [open[0].node];
}
