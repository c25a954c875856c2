// The slider that sets `max_image_tokens`. Its stops are the `budgets` of a preview.

import { byId, counted } from "./dom.js";

const slider = byId("budget");

/** What the user has chosen, by model, since each has costs of its own. No entry leaves pictures at their default. */
let choices = new Map();
let limits = { budgets: [] };

export const savedBudgets = () => [...choices];

export function restoreBudgets(saved) {
  choices = new Map(saved);
}

/** One budget serves all the pictures, so it rises for as long as one of them needs more. */
export function chosenBudget() {
  const choice = choices.get(byId("model").value);
  return choice === undefined ? undefined : Math.max(choice, limits.budgets[0] ?? 0);
}

function description() {
  const { budgets, default_budget: serversBudget, images_shrunk_to_tokens: shrunkTo } = limits;
  const budget = chosenBudget();
  if (shrunkTo !== undefined) return `Shrunk to fit: up to ${counted(shrunkTo, "token")} each`;
  if (budget !== undefined && budget < budgets.at(-1)) return `Up to ${counted(budget, "token")} each`;
  if (serversBudget !== undefined) return `Server's limit: ${counted(serversBudget, "token")} each`;
  return budgets.length === 1 ? "Fixed cost" : "Full size";
}

function describe() {
  const text = description();
  byId("budget-text").textContent = text;
  slider.setAttribute("aria-valuetext", text);
}

/** Takes the fields of a preview that concern the budget. */
export function showBudget({ budgets, default_budget, images_shrunk_to_tokens }) {
  limits = { budgets, default_budget, images_shrunk_to_tokens };
  byId("budget-row").hidden = budgets.length === 0;
  slider.max = budgets.length - 1;
  slider.value = budgets.findLastIndex((stop) => stop <= (chosenBudget() ?? Infinity));
  slider.disabled = budgets.length < 2;
  describe();
}

export const hideBudget = () => showBudget({ budgets: [] });

export function onBudgetChange(changed) {
  slider.addEventListener("input", () => {
    const model = byId("model").value;
    if (slider.value === slider.max) choices.delete(model);
    else choices.set(model, limits.budgets[slider.valueAsNumber]);
    limits.images_shrunk_to_tokens = undefined;
    describe();
    changed();
  });
}
