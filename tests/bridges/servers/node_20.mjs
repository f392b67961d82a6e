// The conformance suite imports fs.globSync, which Node 20 lacks. No client scenario calls it.
import fs from "node:fs";
import { register } from "node:module";

const asModule = (source) => `data:text/javascript,${encodeURIComponent(source)}`;
const completed = asModule('export * from "node:fs"; export const globSync = undefined;');

if (!fs.globSync) {
  register(asModule(`
    export const resolve = (name, context, next) =>
      name === "fs" && context.parentURL.endsWith("/conformance/dist/index.js")
        ? { url: ${JSON.stringify(completed)}, shortCircuit: true }
        : next(name, context);
  `));
}
