// Counts a prompt again after its text has changed, without uploading its files.
//
// A picture's cost follows from its size, so each picture and page is replaced by the header of a bitmap of that size.
// A clip has no such stand-in. It is left out, and only the change in the text is added to the count that had it.

import { call } from "./api.js";
import { totalTokens } from "./attachment.js";
import { picturePart } from "./request.js";

/** Under `--fit-images`, text can take room from a clip. It is fitted again once the text differs by this much. */
const REFIT_TOKENS = 32;

const isClip = (preview) => preview.frames !== undefined;

const costsOf = (reply) => reply.pictures.map(({ tokens }) => tokens).join();

const textTokens = (reply) => reply.count - totalTokens(reply.pictures);

function standIn(preview) {
  if (isClip(preview)) return { type: "text", text: "" };
  return picturePart(`data:image/x-portable-bitmap;base64,${btoa(`P4 ${preview.width} ${preview.height}\n`)}`);
}

/** `files` has the previews of each file of `body`, in order. */
function countWithStandIns(body, files) {
  const remaining = files.values();
  const replace = (part) => (part.type === "text" ? part : remaining.next().value.map(standIn));
  const messages = body.messages.map((message) =>
    Array.isArray(message.content) ? { ...message, content: message.content.flatMap(replace) } : message,
  );
  return call("ui/preview", { ...body, messages, count_only: true });
}

/** Makes one group of the pages of each document, and one of each picture or clip. */
function byFile(previews) {
  const groups = [];
  for (const preview of previews) {
    const last = groups.at(-1);
    if (preview.document && preview.document === last?.[0].document) last.push(preview);
    else groups.push([preview]);
  }
  return groups;
}

/** A prompt that the server has previewed with its real files. */
export class DrawnPrompt {
  #body;
  #textTokens;

  constructor(body, reply) {
    this.#body = body;
    this.reply = reply;
    this.files = byFile(reply.pictures);
  }

  /** Gives the preview of `body`, which has the same files. If they would be drawn otherwise, it gives `undefined`. */
  async recount(body) {
    const counted = await countWithStandIns(body, this.files);
    if (this.reply.pictures.some(isClip)) return this.#withText(textTokens(counted));
    if (costsOf(counted) !== costsOf(this.reply)) return undefined;
    return { ...this.reply, count: counted.count, images_shrunk_to_tokens: counted.images_shrunk_to_tokens };
  }

  async #withText(tokens) {
    const { reply } = this;
    this.#textTokens ??= textTokens(await countWithStandIns(this.#body, this.files));
    const growth = tokens - this.#textTokens;
    const count = reply.count + growth;
    const wasShrunk = Boolean(reply.images_shrunk_to_tokens || reply.videos_cut_to_frames);
    const isTooLong = count > reply.max_prompt_tokens;
    const wasTooLong = reply.count > reply.max_prompt_tokens;
    const mayFitOtherwise = wasShrunk || wasTooLong ? Math.abs(growth) >= REFIT_TOKENS : isTooLong;
    return reply.fits_images && mayFitOtherwise ? undefined : { ...reply, count };
  }
}
