// A chat body as a curl command or a Python script. The key is never in them: they read it from the environment.

export const KEY_VARIABLE = "TAPETUM_API_KEY";

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The body is a here-document, since a picture is too long for an argument. No line of JSON can be `EOF`. */
export function asCurl(baseUrl, body, needsKey) {
  return [
    `curl ${shellWord(`${baseUrl}/chat/completions`)} \\`,
    ...(needsKey ? [`  -H "Authorization: Bearer $${KEY_VARIABLE}" \\`] : []),
    "  -H 'Content-Type: application/json' \\",
    "  --data-binary @- <<'EOF'",
    JSON.stringify(body, null, 2),
    "EOF\n",
  ].join("\n");
}

/** JSON's strings and numbers are Python's too. */
function literal(value, indent = "") {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = `${indent}    `;
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const key = (name) => (Array.isArray(value) ? "" : `${JSON.stringify(name)}: `);
  const items = Object.entries(value).map(([name, item]) => key(name) + literal(item, inner));
  const line = open + items.join(", ") + close;
  if (inner.length + line.length <= 80) return line;
  return `${open}\n${items.map((item) => `${inner}${item},\n`).join("")}${indent}${close}`;
}

export function asPython(baseUrl, { max_image_tokens, media_io_kwargs, ...fields }, needsKey) {
  const extras = Object.entries({ max_image_tokens, media_io_kwargs }).filter(([, value]) => value !== undefined);
  const keywords = Object.entries({ ...fields, extra_body: extras.length ? Object.fromEntries(extras) : undefined });
  return [
    ...(needsKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url=${literal(baseUrl)}, api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"'})`,
    "reply = client.chat.completions.create(",
    ...keywords
      .filter(([, value]) => value !== undefined)
      .map(([name, value]) => `    ${name}=${literal(value, "    ")},`),
    ")",
    "print(reply.choices[0].message.content)\n",
  ].join("\n");
}
