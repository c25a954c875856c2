// Keeps the tray's drawings, the slider and the context bar in step with the next prompt.

import { Refusal, call } from "./api.js";
import { totalTokens } from "./attachment.js";
import { chosenBudget, hideBudget, showBudget } from "./budget.js";
import { draft, showRefusals } from "./composer.js";
import { hideContext, showContext } from "./context.js";
import { DrawnPrompt } from "./counting.js";
import { mainView } from "./drawings.js";
import { clearProblem, showProblem } from "./problem.js";
import { promptBody } from "./request.js";

const PAUSE_MS = 120;

const attachmentsOf = (turns) => turns.flatMap((turn) => turn.attachments);

const withoutBudget = (body) => ({ ...body, max_image_tokens: undefined });

/** The server knows a file that is sent alone by the number 1, and the user by its name. */
function withName(message, name) {
  const named = message.replace(/\b(picture|file|document|video) 1\b/, () => name);
  return named === message ? `${name}: ${message}` : named;
}

/** A new picture may need more than the budget. Only a preview without one tells how much. */
async function drawPrompt(body) {
  try {
    return new DrawnPrompt(body, await call("ui/preview", body));
  } catch (error) {
    if (!(error instanceof Refusal) || body.max_image_tokens === undefined) throw error;
    return drawPrompt(withoutBudget(body));
  }
}

export class Preview {
  #earlierTurns;
  #timer;
  /** The promise of the update that is running. */
  #updating;
  #mustCount = false;
  #mustDraw = false;
  /** It is `undefined` after a failure. */
  #drawn;

  /** `earlierTurns` gives the turns before the draft. */
  constructor(earlierTurns) {
    this.#earlierTurns = earlierTurns;
  }

  /** After a change of text, which uploads no file unless it changes how one is fitted. */
  recount() {
    this.#mustCount = true;
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#update(), PAUSE_MS);
  }

  /** After a change of the files, their budget or the model. */
  redraw() {
    this.#mustDraw = true;
    this.recount();
  }

  /** Whether the drawings may yet change for the prompt as it is. */
  get isPending() {
    const mayRefit = this.#drawn?.reply.fits_images && (this.#mustCount || this.#updating !== undefined);
    return attachmentsOf(this.#turns()).length > 0 && (this.#mustDraw || !this.#drawn || Boolean(mayRefit));
  }

  /** Does at once what is due or has failed before, and resolves when that has succeeded or failed. */
  settle() {
    if (!this.#drawn && !this.#updating) this.#mustDraw = true;
    this.#mustCount = true;
    return this.#update();
  }

  /** The pictures and pages of the latest turn that has any file, on which the next answer's boxes are drawn. */
  latestPictures() {
    const attachments = this.#turns().findLast((turn) => turn.attachments.length > 0)?.attachments;
    if (!attachments || !this.#drawn) return [];
    const describe = (name, { page, width, height, views }) => {
      const view = mainView(views);
      const extent = this.#drawn.reply.locates_in_pixels ? [view.width, view.height] : undefined;
      return { name: page ? `${name}, page ${page}` : name, width, height, image: view.image, extent };
    };
    return this.#drawn.files.slice(-attachments.length).flatMap((previews, index) => {
      const stills = previews.filter(({ frames, views }) => !frames && views.length > 0);
      return stills.map((preview) => describe(attachments[index].name, preview));
    });
  }

  #turns() {
    return [...this.#earlierTurns(), draft()];
  }

  /** One request runs at a time, so that replies come in order and a dragged slider does not flood the server. */
  #update() {
    this.#updating ??= this.#catchUp().finally(() => (this.#updating = undefined));
    return this.#updating;
  }

  async #catchUp() {
    while (this.#mustCount) {
      this.#mustCount = false;
      try {
        if (!this.#mustDraw && this.#drawn) await this.#count();
        if (this.#mustDraw) await this.#draw();
      } catch (error) {
        hideContext();
        if (!this.#mustCount) showProblem("preview", error.message);
      }
    }
  }

  async #count() {
    const reply = await this.#drawn.recount(promptBody(this.#turns()));
    if (!reply) this.#mustDraw = true;
    if (!this.#mustDraw) this.#show(reply);
  }

  async #draw() {
    this.#mustDraw = false;
    this.#drawn = undefined;
    await Promise.all(draft().attachments.map(({ whenRead }) => whenRead));
    showRefusals();
    if (this.#mustDraw) return;
    try {
      await this.#drawTogether();
    } catch (error) {
      if (error instanceof Refusal && (await this.#drawApart())) return this.redraw();
      hideBudget();
      // Typing tries again, unless that would upload files only to have them refused.
      this.#mustDraw ||= !(error instanceof Refusal) || attachmentsOf(this.#turns()).length === 0;
      throw error;
    }
  }

  async #drawTogether() {
    const turns = this.#turns();
    const body = promptBody(turns);
    const budget = chosenBudget();
    const drawn = await drawPrompt(body);
    if (this.#mustDraw) return;
    this.#drawn = drawn;
    // Files that have been sent keep the drawings with which they were answered.
    for (const [index, attachment] of attachmentsOf(turns).entries()) {
      const isSent = !draft().attachments.includes(attachment);
      if (!isSent || attachment.previews.length === 0) attachment.draw(drawn.files[index]);
    }
    this.#show(drawn.reply);
    if (body.max_image_tokens !== undefined && chosenBudget() !== budget) this.redraw();
  }

  /** Tries each new file alone, and says whether any was refused. */
  async #drawApart() {
    const untried = draft().attachments.filter(({ previews }) => previews.length === 0);
    for (const attachment of untried) {
      const body = withoutBudget(promptBody([{ role: "user", text: "", attachments: [attachment] }]));
      const reply = await call("ui/preview", body).catch((error) => error);
      if (this.#mustDraw) break;
      if (reply instanceof Refusal) attachment.refuse(withName(reply.message, attachment.name));
      else if (reply.pictures) attachment.draw(reply.pictures);
    }
    showRefusals();
    return untried.some(({ refusal }) => refusal !== undefined);
  }

  #show(reply) {
    const isBlank = this.#turns().every((turn) => !turn.text && turn.attachments.length === 0);
    showContext(isBlank ? 0 : reply.count, totalTokens(reply.pictures), reply);
    showBudget(reply);
    clearProblem("preview");
  }
}
