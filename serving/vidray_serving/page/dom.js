// User text is inserted only through `createElement` and `textContent`, so it is never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function formatTime(seconds) {
  const tenths = Math.round(seconds * 10);
  return `${Math.floor(tenths / 600)}:${((tenths % 600) / 10).toFixed(1).padStart(4, "0")}`;
}

// Skip unchanged text, because screen readers announce every assignment to a status region.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showNotice(message) {
  getElement("notice-text").textContent = message;
  getElement("notice").hidden = false;
}

export function showDialog(dialog) {
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true });
  });
}
