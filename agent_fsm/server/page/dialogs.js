// Asking for something. A question that interrupts another, such as for the token, gives way to it again.

import { $, h } from "./dom.js";
import { report } from "./problems.js";

const dialog = $("#ask");
const forms = [];

function showLast() {
  if (!forms.length) return dialog.close();
  dialog.replaceChildren(forms.at(-1));
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("input, textarea, select")?.focus();
  if (document.activeElement.matches("input")) document.activeElement.select();
}

function finish(form) {
  if (forms.includes(form)) forms.splice(forms.indexOf(form), 1);
  if (form.isConnected) showLast();
  form.remove();
}

dialog.oncancel = (event) => {
  event.preventDefault();
  finish(forms.at(-1));
};
// A browser may close it at a second Escape without asking.
dialog.onclose = () => dialog.open || forms.splice(0);

/** Show `{element, read}` until `use` takes its value without throwing, or it is closed. */
export function ask({ title, action, field }, use) {
  const [button, fault] = [h("button.primary", action), h("p", { role: "alert" })];
  const close = h("button", { type: "button", onclick: () => finish(form) }, "Close");
  const form = h("form", h("h2", { id: "ask-title" }, title), field.element, fault, h("menu", button, close));
  form.onsubmit = async (event) => {
    event.preventDefault();
    [button.disabled, fault.textContent] = [true, ""];
    try {
      await use(field.read());
      finish(form);
    } catch (error) {
      if (forms.includes(form)) fault.textContent = error.message;
      else report(error);
    }
    button.disabled = false;
  };
  forms.push(form);
  showLast();
}

/** A field for one line of text. */
export function line(label, value = "", type = "text") {
  const input = h("input", { type, value, required: true, autocomplete: "off", spellcheck: false });
  return { element: h("label", h("span", label), input), read: () => input.value };
}
