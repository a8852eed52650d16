// Forms and dialogs. They show a failed call at the field that it names, and offer its remedies.

import { problemOf } from "./api.js";
import { fill, h } from "./dom.js";
import { problem } from "./problem.js";
import { actions, button, failure, newId } from "./widgets.js";

/** @import {Child} from "./dom.js" */
/** @import {Answer} from "./types.js" */

/** @param {Element} control */
const reveal = (control) => control.closest("details")?.toggleAttribute("open", true);

/** Runs `submit` once at a time, with the remedies of its last failure that are ticked. An error goes to the control
 * whose `data-field` has its field, or else above the last child, which holds the buttons.
 * @type {(submit: (answers: Answer[]) => unknown, ...children: Child[]) => HTMLFormElement} */
export function form(submit, ...children) {
  const [errors, atField] = [h("div", { role: "alert" }), h("p", { role: "alert", class: "ink bad" })];
  /** @type {() => Answer[]} */
  let picked = () => [];

  /** @param {unknown} error */
  function explain(error) {
    const found = problemOf(error);
    const control = found?.field && element.querySelector(`[data-field~="${CSS.escape(found.field)}"]:enabled`);
    if (found?.remedies.length) {
      const fault = problem(found, { ticks: [""] });
      picked = fault.picked;
      fill(errors, h("div", { class: "notice bad" }, fault.element));
    } else if (found && control instanceof HTMLElement) {
      fill(atField, found.cause.replace(`${found.field}: `, ""));
      control.after(atField);
      control.ariaInvalid = "true";
      reveal(control);
      control.focus();
    } else fill(errors, failure(error));
  }

  /** @param {Event} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      const answers = picked();
      picked = () => [];
      fill(errors);
      atField.remove();
      for (const control of element.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
      await submit(answers);
    } catch (error) {
      explain(error);
    }
    element.ariaBusy = null;
  };
  const element = h("form", { class: "stack", onsubmit }, ...children.slice(0, -1), errors, children.at(-1));
  // A browser cannot point at a wrong value that is folded away.
  element.addEventListener("invalid", ({ target }) => target instanceof Element && reveal(target), { capture: true });
  return element;
}

/** A modal form, which closes once `submit` has succeeded, or when `signal` fires.
 * @type {(signal: AbortSignal, title: string, body: Child, go: HTMLElement,
 *   submit: (answers: Answer[]) => Promise<unknown>) => void} */
export function ask(signal, title, body, go, submit) {
  const [id, progress] = [newId(), h("p", { role: "status" })];
  const close = () => dialog.close();
  const back = button("Go back", close);
  /** A call that has been sent cannot be taken back. @param {Answer[]} answers */
  const send = async (answers) => {
    fill(progress, "This is under way. Closing the dialog does not stop it.");
    fill(back, "Close");
    await submit(answers).finally(() => {
      fill(progress);
      fill(back, "Go back");
    });
    close();
  };
  const content = form(send, h("h2", { id }, title), body, progress, actions(back, go));
  const dialog = h("dialog", { "aria-labelledby": id }, content);
  dialog.addEventListener("close", () => dialog.remove());
  signal.addEventListener("abort", close);
  document.body.append(dialog);
  dialog.showModal();
}
