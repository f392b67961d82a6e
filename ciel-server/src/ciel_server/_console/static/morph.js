// Changes an element's children to match new ones. Nodes that stay are not replaced, so the
// reader keeps their focus, their selection and the sections that they have opened.

export function morph(element, wanted) {
  const ids = new Set([...wanted.children].map((child) => child.id));
  for (const child of [...element.children]) {
    if (child.id && !ids.has(child.id)) child.remove();
  }
  let current = element.firstChild;
  for (const node of [...wanted.childNodes]) {
    const match = node.id ? element.children.namedItem(node.id) : current;
    const isSame = match?.nodeName === node.nodeName && match.id === node.id;
    if (isSame) update(match, node);
    // Moving a node would take its focus, so what stands in its way is removed.
    while (isSame && current !== match && !current.id) current = removeAndGoOn(current);
    if (isSame && match === current) current = current.nextSibling;
    else element.insertBefore(isSame ? match : node, current);
  }
  while (current) current = removeAndGoOn(current);
}

function removeAndGoOn(node) {
  const next = node.nextSibling;
  node.remove();
  return next;
}

function update(node, wanted) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  // The reader may be typing in such an element.
  if (node.hasAttribute("data-keep")) return;
  for (const name of node.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (name !== "open" && node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  morph(node, wanted);
}
