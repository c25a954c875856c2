// A chat body as a curl command or a Python script. The key is never in them: they read it from the environment.

import { writeExactly } from "./json.js";

export const KEY_VARIABLE = "TAPETUM_API_KEY";

const PYTHON_CONSTANTS = new Map([
  [null, "None"],
  [true, "True"],
  [false, "False"],
]);

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The body is a here-document, since a picture is too long for an argument. No line of JSON can be `EOF`. */
export function asCurl(baseUrl, body, needsKey) {
  return [
    `curl ${shellWord(`${baseUrl}/chat/completions`)} \\`,
    ...(needsKey ? [`  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  -H 'Content-Type: application/json' \\",
    "  --data-binary @- <<'EOF'",
    writeExactly(body),
    "EOF\n",
  ].join("\n");
}

/** JSON's strings and numbers are Python's too. */
const pythonScalar = (value) => PYTHON_CONSTANTS.get(value) ?? JSON.stringify(value);

const literal = (value) => writeExactly(value, pythonScalar, "    ");

export function asPython(baseUrl, { max_image_tokens, media_io_kwargs, chat_template_kwargs, ...fields }, needsKey) {
  const extras = { max_image_tokens, media_io_kwargs, chat_template_kwargs };
  const hasExtras = Object.values(extras).some((value) => value !== undefined);
  const keywords = Object.entries({ ...fields, extra_body: hasExtras ? extras : undefined });
  const given = keywords.filter(([, value]) => value !== undefined);
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseUrl)}, api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...given.map(([name, value]) => `    ${name}=${literal(value)},`),
    ")",
    "print(reply.choices[0].message.content)\n",
  ].join("\n");
}
