// What the list and the log show, as nodes. A button names its action in `data-action`.

import {codeBlock, markdown} from "./markdown.js";
import {age, hints, title} from "./names.js";
import {hasExactRate, isBusy, runsElsewhere} from "./run.js";
import {children, hasOutput, path} from "./turns.js";

const ENDINGS = {
  length: "Cut off at the token limit.",
  stopped: "Stopped.",
  interrupted: "This reply was cut off.",
  invalid: "This reply failed the check against its schema.",
};

const button = (action, label, attributes) =>
  ["button", {type: "button", "data-action": action, ...attributes}, label];

const icon = (action, shape, label, attributes) =>
  button(action, "", {class: `icon ${shape}`, "aria-label": label, title: label, ...attributes});

// Unlike `disabled`, this lets a button keep the focus once it has been used.
const resting = (off) => ({"aria-disabled": off && "true"});

export function list(chats, current) {
  const known = hints(chats);
  return chats.toSorted((a, b) => age(b) - age(a)).map((chat) => {
    const name = title(chat), hint = known.get(chat.id);
    const state = isBusy(chat) ? "replying" : chat.error ? "failed" : !chat.turns.length && "draft";
    return ["li", {"data-chat": chat.id},
      ["a", {href: `#${chat.id}`, "data-action": "open", "aria-current": chat === current && "page"},
        ["span", {dir: "auto"}, name],
        state && ["small", {class: state}, state],
        hint && ["small", {class: "hint", dir: "auto"}, hint]],
      icon("remove", "bin", `Delete “${name}”${hint ? `, ${hint}` : ""}`, {title: "Delete"})];
  });
}

export const undo = (deleted) =>
  deleted.length ? [["span", {}, "Deleted “", ["bdi", {}, title(deleted.at(-1))], "”"], button("undo", "Undo")] : [];

/** The line above the box, when what is typed there is not simply the next message. */
export function mode(chat, call) {
  if (chat.form.edit) return [["span", {}, "Editing. The earlier version is kept."], button("cancel", "Cancel", {class: "quiet"})];
  if (!call) return [];
  return [
    ["span", {tabindex: 0}, call.of > 1 ? `Result ${call.number} of ${call.of}: ` : "Result of ", ["code", {}, `${call.name}(${call.arguments})`]],
    button("skip", "Skip", {class: "quiet"}),
  ];
}

export function log(chat, onChange) {
  if (chat.turns.length) return path(chat).map((index) => turnView(chat, index, onChange));
  return [["div", {class: "welcome"},
    ["strong", {}, "Ask anything"],
    ["p", {}, "Raise Replies to compare several answers side by side. Conversations are saved in this browser only."]]];
}

function turnView(chat, index, onChange) {
  const turn = chat.turns[index];
  const disabled = isBusy(chat);
  const versions = children(chat.turns, turn.parent), at = versions.indexOf(index);
  const step = (shape, label, target) =>
    icon("version", shape, label, {"data-target": target, ...resting(disabled || target === undefined)});
  const kind = `turn${turn.replies.length > 1 ? " wide" : ""}${chat.form.edit?.turn === index ? " editing" : ""}`;
  // Only the replies have a key. The rest is reused, so an arrow keeps the focus from one version to the next.
  return ["div", {class: kind, "data-turn": index},
    turn.call && ["p", {class: "result"}, "Result of ", ["code", {}, turn.call.name]],
    ["div", {class: "question", dir: "auto"}, turn.question],
    ["div", {class: "asked"},
      index in chat.form.rewrites && ["span", {class: "rewrite"}, "Unsent rewrite"],
      versions.length > 1 && ["span", {class: "versions"},
        step("back", "Previous version", versions[at - 1]),
        `${at + 1} / ${versions.length}`,
        step("forward", "Next version", versions[at + 1])],
      icon("copyQuestion", "copy", "Copy message"),
      icon("edit", "pen", "Edit", {disabled})],
    turn.dropped && ["p", {class: "dropped"},
      `The ${turn.dropped > 1 ? `${turn.dropped} oldest messages were` : "oldest message was"} left out, to fit the model’s context.`],
    ["div", {key: `${chat.id}/${index}`, class: "replies"}, ...turn.replies.map((_, choice) => replyView(chat, index, choice, onChange))]];
}

function replyView(chat, index, choice, onChange) {
  const turn = chat.turns[index], reply = turn.replies[choice];
  const disabled = isBusy(chat), chosen = choice === turn.chosen;
  const finish = reply.finish ?? (disabled ? null : "interrupted");
  const text = turn.json
    ? [reply.text && codeBlock("json", [reply.text], "wrapped")]
    : markdown(`${chat.id}/${index}/${choice}`, reply.text, Boolean(finish), onChange);
  const ending = ENDINGS[finish] ?? (finish && !hasOutput(reply) && "The model gave an empty reply.");
  return ["article", {class: `reply${chosen ? " chosen" : ""}`, "data-choice": choice},
    reply.reasoning && ["details", {class: "reasoning"},
      ["summary", {}, finish || reply.text || reply.calls.length ? "Reasoning" : "Reasoning…"],
      ["p", {dir: "auto"}, reply.reasoning]],
    ["div", {class: "text"}, ...text],
    ["div", {class: "calls"}, ...reply.calls.map((call) => codeBlock(`Tool call: ${call.name}`, [call.arguments], "wrapped call"))],
    !finish && progress(chat, reply),
    ending && ["p", {class: `ending ${finish}`},
      ending, ["interrupted", "invalid"].includes(finish) && button("regenerate", "Retry", {disabled})],
    ["footer", {},
      reply.model && ["bdi", {class: "author"}, reply.model],
      ["span", {class: "figures"}, figures(reply)],
      icon("copyReply", "copy", "Copy reply", {hidden: !reply.text}),
      icon("regenerate", "again", "Regenerate", {disabled, hidden: !finish}),
      turn.replies.length > 1 && button("pick", chosen ? "In use" : "Use this", {
        class: "pick", ...resting(chosen || runsElsewhere(chat)),
      })]];
}

function progress({run}, reply) {
  if (!run) return ["p", {class: "progress"}, "Being written in another tab…"];
  if (hasOutput(reply)) return null;
  const seconds = Math.floor((performance.now() - run.start) / 1000);
  const stage = run.accepted ? "Reading the prompt…" : "Waiting for the server…";
  return ["p", {class: "progress"}, seconds ? `${stage} ${seconds} s` : stage];
}

function figures(reply) {
  const {firstToken, rate, promptTokens, cachedTokens} = reply;
  const parts = [
    firstToken !== undefined && `first token ${firstToken.toFixed(2)} s`,
    rate && `${hasExactRate(reply) ? "" : "≈"}${rate.toFixed(1)} tokens/s`,
    promptTokens && `${cachedTokens} of ${promptTokens} cached`,
  ];
  // The first release saved its figures as text.
  return reply.figures ?? parts.filter(Boolean).map((part) => part.replaceAll(" ", "\u00a0")).join("\u00a0· ");
}
