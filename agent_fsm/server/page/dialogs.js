// Asking for one value, and reporting a failure.

import { $ } from "./dom.js";

const dialog = $("#ask");
$("#ask [type=button]").onclick = () => dialog.close();
$("#problem button").onclick = () => report(null);

/** Show a form until `use` takes its value without throwing, or it is closed. */
export function ask({ title, label, action, value = "", type = "text" }, use) {
  const [input, area] = [$("#ask input"), $("#ask textarea")];
  const [field, other] = type === "json" ? [area, input] : [input, area];
  const [button, fault] = [$("#ask .primary"), $("#ask [role=alert]")];
  Object.assign(field, { value, hidden: false, disabled: false, required: true });
  Object.assign(other, { hidden: true, disabled: true });
  Object.assign(button, { textContent: action, disabled: false });
  input.type = type === "password" ? type : "text";
  $("#ask-title").textContent = title;
  $("#ask label span").textContent = label;
  fault.textContent = "";
  const submit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    const error = await Promise.resolve(field.value)
      .then(use)
      .then(
        () => null,
        (error) => error,
      );
    if (!dialog.open || dialog.onsubmit !== submit) return report(error);
    button.disabled = false;
    if (error) fault.textContent = error.message;
    else dialog.close();
  };
  dialog.onsubmit = submit;
  dialog.showModal();
  field.select();
}

export function report(error) {
  $("#problem span").textContent = error?.message ?? "";
  $("#problem").hidden = !error;
}
