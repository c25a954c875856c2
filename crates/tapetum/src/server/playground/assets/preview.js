// Keeps the drawings, the slider and the context bar in step with the prompt.

import { call } from "./api.js";
import { chosenBudget, fitBudget } from "./budget.js";
import { showContext } from "./context.js";
import { clearProblem, showProblem } from "./problem.js";
import { promptBody } from "./request.js";

const PAUSE_MS = 120;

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

/** The server knows a file by its place among those of its kind, and the user by its name. */
function blamedIn(message, pictures) {
  const [, noun, number] = /\b(picture|file|document|video) (\d+)/.exec(message) ?? [];
  const kind = noun === "document" ? "file" : noun;
  return pictures.filter((picture) => picture.kind === kind)[number - 1];
}

export class Preview {
  #turns;
  #timer;
  #isRunning = false;
  #isDue = false;
  #mustDraw = false;
  #drawnModel;

  /** `turns` gives the turns of the next request. */
  constructor(turns) {
    this.#turns = turns;
  }

  /** After a change of text, which needs no pixels. */
  recount() {
    this.#isDue = true;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#run(), PAUSE_MS);
  }

  /** After a change of the pictures, their budget or the model. */
  redraw() {
    this.#mustDraw = true;
    this.recount();
  }

  /** One request at a time, so that replies come in order and a dragged slider does not flood the server. */
  async #run() {
    if (this.#isRunning) return;
    this.#isRunning = true;
    while (this.#isDue) {
      const turns = this.#turns();
      const pictures = turns.flatMap((turn) => turn.pictures);
      const draws = this.#mustDraw;
      this.#isDue = this.#mustDraw = false;
      try {
        const reply = await (draws ? this.#draw(turns, pictures) : call("tokenize", promptBody(turns)));
        const ofPictures = pictures.reduce((sum, picture) => sum + picture.tokens, 0);
        const isBlank = pictures.length === 0 && turns.every((turn) => !turn.text);
        showContext(isBlank ? 0 : reply.count, ofPictures, reply.max_model_len);
        clearProblem("preview");
      } catch (error) {
        this.#mustDraw = true;
        if (!this.#isDue) this.#fail(error, pictures, promptBody(turns).model);
      }
    }
    this.#isRunning = false;
  }

  async #draw(turns, pictures) {
    const body = promptBody(turns);
    // A new picture may need more than the budget. Only a preview without one tells how much.
    const reply = await call("ui/preview", body).catch((error) => {
      if (body.max_image_tokens === undefined) throw error;
      return call("ui/preview", Object.assign(body, { max_image_tokens: undefined }));
    });
    const budget = chosenBudget();
    fitBudget(reply.pictures.filter((preview) => !preview.frames));
    if (chosenBudget() !== budget) this.redraw();
    byFile(reply.pictures).forEach((previews, index) => pictures[index].draw(previews));
    this.#drawnModel = body.model;
    return reply;
  }

  #fail(error, pictures, model) {
    const named = blamedIn(error.message, pictures);
    const isOutdated = model !== this.#drawnModel;
    for (const picture of pictures.filter((picture) => isOutdated || picture.tokens === 0)) picture.erase();
    if (isOutdated) fitBudget([]);
    showContext(0, 0, null);
    showProblem("preview", named ? `${named.name}: ${error.message}` : error.message);
  }
}
