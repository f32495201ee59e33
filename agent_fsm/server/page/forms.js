// A form for a JSON Schema. What has no plainer control, such as a list, is written as JSON. The server validates.

import { parse } from "./api.js";
import { h, isObject, json, unmasked } from "./dom.js";

const MAX_DEPTH = 4;
const HINTS = { integer: "A whole number", number: "A number", array: "A list, as JSON", object: "An object, as JSON" };

/** Follow references, and take "this or null" for this. */
function resolve(schema, root) {
  const { $ref, anyOf, ...rest } = schema;
  if ($ref) return { ...resolve(root.$defs?.[$ref.split("/").at(-1)] ?? {}, {}), ...rest };
  const types = Array.isArray(rest.type) && rest.type.map((type) => ({ type }));
  const options = anyOf || types || [];
  const others = options.filter((option) => option.type !== "null");
  if (others.length !== 1) return rest;
  return { ...rest, ...resolve(others[0], root), nullable: options.length > 1 };
}

/** For a value that has no schema. */
function guess(value) {
  if (isObject(value)) return { type: "object" };
  return ["string", "number", "boolean"].includes(typeof value) ? { type: typeof value } : {};
}

const defaultOf = (schema) => ("default" in schema ? `Default: ${json(schema.default)}` : "");

function choicesOf(schema) {
  if ("const" in schema) return [schema.const];
  return schema.enum ?? (schema.type === "boolean" ? [true, false] : null);
}

function choice(schema, value) {
  const values = [...choicesOf(schema), ...(schema.nullable ? [null] : []), value];
  const options = [...new Set(values.map((each) => (each === undefined ? "" : json(each))))];
  const words = (text) => (text.startsWith('"') ? text.slice(1, -1) : text || defaultOf(schema));
  const control = h(
    "select",
    options.map((text) => h("option", { value: text }, words(text))),
  );
  control.value = value === undefined ? "" : json(value);
  return control;
}

function single(name, schema, value, isRequired) {
  const isChoice = choicesOf(schema) !== null;
  // A text field would lose a carriage return, and would hide the characters that `json` spells out.
  const isPlain = value == null || (typeof value === "string" && unmasked(value) === value && !value.includes("\r"));
  const isText = schema.type === "string" && isPlain && !isChoice;
  const first = value === undefined ? "" : isText ? (value ?? "") : json(value);
  const takes = HINTS[schema.type] ?? "JSON";
  const control = isChoice ? choice(schema, value) : h("textarea", { rows: 1, value: first, spellcheck: false });
  if (!isChoice) control.placeholder = defaultOf(schema) || (isText ? (schema.format ?? "") : takes);
  control.ariaLabel = name;
  const read = () => {
    if (control.value === first && (value !== undefined || !isRequired)) return value;
    if (!control.value) return schema.nullable ? null : isText ? "" : undefined;
    try {
      return isText ? control.value : parse(control.value);
    } catch {
      throw new Error(`${name} is not valid. It takes: ${takes}.`);
    }
  };
  const title = h(
    "span",
    h("b", unmasked(name)),
    !isRequired && " (optional)",
    schema.description && ` ${schema.description}`,
  );
  return { element: h("label", title, control), read };
}

function field(name, given, value, isRequired, root, depth) {
  const schema = resolve(given ?? guess(value), root);
  const properties = new Map(Object.entries(schema.properties ?? {}));
  const values = new Map(isObject(value) ? Object.entries(value) : []);
  // The value's own order comes first, so that an untouched form gives the same JSON.
  const names = [...new Set([...values.keys(), ...properties.keys()])];
  const isPresent = isObject(value) || (isRequired && !schema.nullable);
  if (!(names.length && isPresent && depth < MAX_DEPTH)) return single(name, schema, value, isRequired);
  const fields = names.map((key) => {
    const isNeeded = !properties.has(key) || Boolean(schema.required?.includes(key));
    return field(key, properties.get(key), values.get(key), isNeeded, root, depth + 1);
  });
  const elements = fields.map(({ element }) => element);
  return {
    element: h("fieldset", depth > 0 && h("legend", unmasked(name)), elements),
    read: () => Object.fromEntries(names.map((key, index) => [key, fields[index].read()])),
  };
}

/** `{element, read}`. What `read` leaves undefined is left out of the JSON. */
export const form = (schema, value) => field("Value", schema, value, true, schema ?? {}, 0);
