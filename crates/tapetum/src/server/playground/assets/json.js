// JSON that keeps the order of its keys and the digits of its numbers. `JSON.parse` moves keys that are numbers to the
// front, and rounds integers above 2^53.

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\]]|[^\s"{}[\],:]+/g;
const LINE_WIDTH = 80;

class ExactNumber {
  constructor(digits) {
    this.digits = digits;
  }
}

/** Objects become `Map`s. It throws what `JSON.parse` throws. */
export function parseExactly(text) {
  JSON.parse(text);
  // The text is valid, so its commas and colons tell nothing.
  const tokens = text.match(TOKEN).values();
  const next = () => tokens.next().value;

  function read(token) {
    if (token === "[") {
      const items = [];
      for (let item = next(); item !== "]"; item = next()) items.push(read(item));
      return items;
    }
    if (token === "{") {
      const entries = new Map();
      for (let key = next(); key !== "}"; key = next()) entries.set(JSON.parse(key), read(next()));
      return entries;
    }
    return /^[-\d]/.test(token) ? new ExactNumber(token) : JSON.parse(token);
  }
  return read(next());
}

/** `writeScalar` spells strings, plain numbers, booleans and null. Fields that are `undefined` are left out. */
export function writeExactly(value, writeScalar = JSON.stringify, indent = "") {
  if (value instanceof ExactNumber) return value.digits;
  if (value === null || typeof value !== "object") return writeScalar(value);

  const inner = `${indent}  `;
  const write = (item) => writeExactly(item, writeScalar, inner);
  if (Array.isArray(value)) return enclose("[]", value.map(write), indent);
  const entries = value instanceof Map ? [...value] : Object.entries(value);
  const given = entries.filter(([, item]) => item !== undefined);
  return enclose("{}", given.map(([key, item]) => `${writeScalar(key)}: ${write(item)}`), indent);
}

function enclose([open, close], items, indent) {
  const width = items.reduce((sum, item) => sum + item.length + ", ".length, indent.length);
  if (width <= LINE_WIDTH || items.length === 0) return open + items.join(", ") + close;
  return `${open}\n${items.map((item) => `${indent}  ${item}`).join(",\n")}\n${indent}${close}`;
}
