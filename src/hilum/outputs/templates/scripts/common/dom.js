// DOM helpers. Users' text reaches a page only as text nodes and attribute values.

function getElement(id) {
  return document.getElementById(id);
}

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Show `text` in the element `id`, or hide the element if `text` is empty. */
function setNotice(id, text) {
  const element = getElement(id);
  // Assigning the same text again would make a screen reader repeat it.
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** Read `object[name]`, where `name` is a user's text and may be "__proto__" or "constructor". */
function getOwnProperty(object, name) {
  return Object.hasOwn(object, name) ? object[name] : undefined;
}
