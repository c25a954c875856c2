// The schema that the user has pasted, as a `response_format`.

import { parseExactly } from "./json.js";

/** OpenAI's requests, formats and functions hold a schema under these keys, which JSON Schema itself does not have. */
const WRAPPER_KEYS = ["response_format", "json_schema", "schema", "function", "parameters", "input_schema"];

/** A schema that has none of these at its top is most likely an example of the answer. */
const KEYWORDS = ["type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "pattern"];

function unwrap(value) {
  if (!(value instanceof Map) || value.has("properties")) return value;
  const key = WRAPPER_KEYS.find((key) => value.get(key) instanceof Map);
  return key ? unwrap(value.get(key)) : value;
}

function parse(text) {
  try {
    return parseExactly(text);
  } catch (cause) {
    throw new Error(`The schema is not JSON: ${cause.message}`, { cause });
  }
}

export function responseFormat(text) {
  if (!text.trim()) return undefined;
  const schema = unwrap(parse(text));
  if (schema instanceof Map && schema.get("type") === "json_object") return { type: "json_object" };
  if (schema instanceof Map && schema.size > 0 && !KEYWORDS.some((keyword) => schema.has(keyword))) {
    throw new Error('The schema does not say what the answer is. Give it a "type", and an object its "properties".');
  }
  return { type: "json_schema", json_schema: { name: "answer", schema } };
}
