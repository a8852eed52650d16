// Builds and updates elements. A string only ever becomes a text node or an attribute's value, never markup.

/** @typedef {Node | string | false | undefined} Leaf */
/** @typedef {Leaf | (Leaf | Leaf[])[]} Child */
/** @typedef {Record<string, string | number | boolean | undefined | ((event: any) => unknown)>} Attributes */

/** @param {Child[]} children */
const nodes = (children) =>
  children.flat(2).flatMap((child) => (!child ? [] : typeof child === "string" ? new Text(child) : child));

/** @type {<E extends Element>(element: E, attributes: Attributes, children: Child[]) => E} */
function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (value !== false && value !== undefined) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const node of nodes(children)) element.append(node);
  return element;
}

/** @type {<K extends keyof HTMLElementTagNameMap>(tag: K, attributes?: Attributes, ...children: Child[]) =>
 *   HTMLElementTagNameMap[K]} */
export const h = (tag, attributes = {}, ...children) => dress(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces what `parent` holds. @type {(parent: Element, ...children: Child[]) => void} */
export const fill = (parent, ...children) => parent.replaceChildren(...nodes(children));

/** As `fill`, but changes only what differs, so that focus, selection and scrolling survive a live update. Listeners
 * are not carried over.
 * @type {(parent: Element, ...children: Child[]) => void} */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  wanted.forEach((next, at) => {
    const old = parent.childNodes[at];
    if (!old) return parent.append(next);
    if (old.isEqualNode(next)) return;
    if (!(old instanceof Element && next instanceof Element) || old.tagName !== next.tagName)
      return old.replaceWith(next);
    for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of next.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    patch(old, [...next.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
}
