// Small helpers for the document. Strings always become text, never markup.

export const $ = id => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, onclick, properties) => element("button", { type: "button", onclick, ...properties }, label);

export function tell(place, message) {
  if (place.textContent !== (message ?? "")) place.textContent = message;
  place.hidden = !message;
}

/** Replaces only the children that differ, so that a selection or the focus in the others stays. */
export function update(parent, children, isSame = (a, b) => a.isEqualNode(b)) {
  const old = [...parent.children];
  children.forEach((child, index) => {
    if (!old[index]) parent.append(child);
    else if (!isSame(old[index], child)) old[index].replaceWith(child);
  });
  old.slice(children.length).forEach(child => child.remove());
}

/** Enter submits, unless it ends an input method's word (229 in Safari) or is a phone's only way to a new line. */
export function submitOnEnter(textarea, submit) {
  textarea.addEventListener("keydown", event => {
    const composing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || composing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    submit();
  });
}

export function copyButton(label, text) {
  const copy = button("Copy", async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyOverPlainHttp(text());
    copy.textContent = "Copied";
    setTimeout(() => (copy.textContent = "Copy"), 1500);
  }, { ariaLabel: label });
  return copy;
}

function copyOverPlainHttp(text) {
  const fill = event => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

export function download(text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: "conversation.json" }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));

export const rate = value => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
