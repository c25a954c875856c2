// Finds the boxes and points in a grounding or layout answer.
//
// Each is `{label, coordinates}`. A box has its left, top, right and bottom, and a point its x and y. They are in the
// model's own units, unless the format has an `extent` of its own.

const MAX_BOXES = 500;
/** DocTags' locations run from 0 to 500 along each side of the page. */
const DOCTAGS_EXTENT = [500, 500];

const JSON_OBJECT = /\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}/g;
const NAME_OR_BOX = /<(?:ref|\|object_ref_start\|)>(?<name>[^<]*)|<(?:box|\|box_start\|)>(?<box>[^<]*)</g;
const POINTS = /<points\b(?<attributes>[^<>]*)>(?<label>[^<]*)/g;
const HTML_BOX = /<(?<tag>\w+)\b[^<>]*\bdata-bbox="(?<box>[^"]*)"/g;
const DOCTAGS_BOX = /(?:<(?!loc_)(?<tag>\w+)>)?(?<box>(?:<loc_\d+>){4})/g;

const numbersIn = (text) => (text.match(/-?\d+(\.\d+)?/g) ?? []).map(Number);

/** Each object is read alone, so that an answer which streams or was cut off shows those that are whole. */
function* inJson(text) {
  for (const [source] of text.matchAll(JSON_OBJECT)) {
    let object;
    try {
      object = JSON.parse(source);
    } catch {
      continue;
    }
    const coordinates = object.bbox_2d ?? object.point_2d;
    if (Array.isArray(coordinates)) yield { label: String(object.label ?? object.text_content ?? ""), coordinates };
  }
}

/** Qwen-VL and Qwen2-VL name an object, and then give one or more boxes. */
function* inMarks(text) {
  let label = "";
  for (const { groups } of text.matchAll(NAME_OR_BOX)) {
    if (groups.box === undefined) label = groups.name.trim();
    else yield { label, coordinates: numbersIn(groups.box) };
  }
}

/** Qwen2.5-VL points with `<points x1="1" y1="2" x2="3" y2="4">`. */
function* inPoints(text) {
  for (const { groups } of text.matchAll(POINTS)) {
    for (const [, x, y] of groups.attributes.matchAll(/\bx\d*="([\d.]+)"\s+y\d*="([\d.]+)"/g)) {
      yield { label: groups.label.trim(), coordinates: [Number(x), Number(y)] };
    }
  }
}

/** This is the layout that the prompt "QwenVL HTML" asks for. */
function* inHtml(text) {
  for (const { groups } of text.matchAll(HTML_BOX)) {
    yield { label: groups.tag, coordinates: numbersIn(groups.box), isLayout: true };
  }
}

function* inDocTags(text) {
  const pages = text.split("<page_break>");
  for (const [index, page] of pages.entries()) {
    for (const { groups } of page.matchAll(DOCTAGS_BOX)) {
      const name = groups.tag === "otsl" ? "table" : (groups.tag ?? "text");
      yield {
        label: name.replace(/_level_\d+$/, "").replaceAll("_", " "),
        coordinates: numbersIn(groups.box),
        extent: DOCTAGS_EXTENT,
        isLayout: true,
        page: pages.length > 1 ? index : undefined,
      };
    }
  }
}

const isWhole = ({ coordinates }) => [2, 4].includes(coordinates.length) && coordinates.every(Number.isFinite);

export function findBoxes(text) {
  const found = [inJson, inMarks, inPoints, inHtml, inDocTags].flatMap((find) => [...find(text)]);
  return found.filter(isWhole).slice(0, MAX_BOXES);
}
