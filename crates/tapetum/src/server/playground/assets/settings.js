// The panel of settings. On a small screen it takes the conversation's place.

import { byId } from "./dom.js";

const toggle = byId("show-settings");
const fields = [...byId("settings").querySelectorAll("input, select, textarea")];

const valueKey = (field) => (field.type === "checkbox" ? "checked" : "value");

export const savedSettings = () => Object.fromEntries(fields.map((field) => [field.id, field[valueKey(field)]]));

export function restoreSettings(saved) {
  for (const field of fields.filter(({ id }) => id in saved)) field[valueKey(field)] = saved[field.id];
}

/** An empty field gives `undefined`, which is not sent. */
export function numberIn(id) {
  const { value, valueAsNumber } = byId(id);
  return value === "" ? undefined : valueAsNumber;
}

function setOpen(isOpen) {
  toggle.setAttribute("aria-expanded", isOpen);
  toggle.textContent = isOpen ? "Back to chat" : "Settings";
  toggle.classList.toggle("primary", isOpen);
}

toggle.addEventListener("click", () => setOpen(toggle.getAttribute("aria-expanded") === "false"));
addEventListener("keydown", (event) => {
  if (event.key === "Escape") setOpen(false);
});
