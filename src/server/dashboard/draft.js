// Keeps what has been chosen in the guided start, for this tab, until the recovery starts. It keeps no secret.

const KEY = "redoubt.draft";

/** @returns {Record<string, any>} */
const all = () => JSON.parse(sessionStorage.getItem(KEY) ?? "{}");

/** False for a URI with a password, or with any option but a zone. @param {string} text */
export const isHarmless = (text) =>
  !/@|:\/\//.test(text) ||
  /^[a-z][\w+]*:\/\/([^:@/?]*@)?([^:@/?]|:\d)*(\/[^@?]*)?(\?time-zone=[\w/+:-]*)?$/i.test(text);

/** @type {(name: string) => any} */
export const recall = (name) => all()[name];

/** @type {(name: string, value: unknown) => void} */
export const remember = (name, value) => sessionStorage.setItem(KEY, JSON.stringify({ ...all(), [name]: value }));

export const forgetDraft = () => sessionStorage.removeItem(KEY);

/** Gives the controls the values that they last had under `name`, and keeps those that they get. Call what it returns
 * after a change that a script has made.
 * @type {(name: string, controls: Record<string, HTMLInputElement | HTMLTextAreaElement>) => () => void} */
export function keep(name, controls) {
  const [kept, entries] = [recall(name) ?? {}, Object.entries(controls)];
  /** @param {HTMLInputElement | HTMLTextAreaElement} control */
  const state = (control) =>
    "checked" in control && ["radio", "checkbox"].includes(control.type)
      ? { checked: control.checked }
      : { value: isHarmless(control.value.trim()) ? control.value : "" };
  const save = () => remember(name, Object.fromEntries(entries.map(([key, control]) => [key, state(control)])));
  for (const [key, control] of entries) {
    Object.assign(control, kept[key]);
    control.addEventListener("input", save);
  }
  return save;
}
