// The settings, kept as they were typed. Each name is also the id of its field.

import {$} from "./dom.js";

export const DEFAULTS = {count: "1", temperature: "0.7", limit: "", system: "", schema: "", tools: "", model: ""};

const isObject = (value) => value?.constructor === Object;

export function show(settings) {
  for (const [name, value] of Object.entries(settings)) {
    if (name !== "model" && $(name).value !== value) $(name).value = value; // see models.js
  }
}

/** The labels of the settings in use that shape a reply. The page shows them, so that they are not forgotten. */
export function inForce(settings) {
  const labels = {system: "System prompt", schema: "JSON schema", tools: "Tools"};
  return Object.keys(labels).filter((name) => settings[name].trim()).map((name) => labels[name]);
}

function mistake(field, message) {
  return Object.assign(new Error(message), {field});
}

function number(name, label) {
  const field = $(name);
  if (!field.validity.valid) throw mistake(field, `${label}: ${field.validationMessage}`);
  return field.value ? field.valueAsNumber : undefined;
}

function json(name, label) {
  try {
    return $(name).value.trim() ? JSON.parse($(name).value) : undefined;
  } catch (error) {
    throw mistake($(name), `${label} is not valid JSON: ${error.message}`);
  }
}

/** The dialog's fields as a request's options. Throws an error, with its `field`, if one is invalid. */
export function options() {
  const schema = json("schema", "The schema"), tools = json("tools", "The list of tools");
  if (schema !== undefined && !isObject(schema)) {
    throw mistake($("schema"), 'The schema must be a JSON object, such as {"type": "object"}.');
  }
  if (tools !== undefined && !(Array.isArray(tools) && tools.every(isObject))) {
    throw mistake($("tools"), "The tools must be a JSON list of objects, even if there is only one.");
  }
  return {
    n: Number($("count").value),
    temperature: number("temperature", "Temperature"),
    max_tokens: number("limit", "Max tokens"),
    response_format: schema && {type: "json_schema", json_schema: {name: "reply", schema}},
    tools,
  };
}
