// Keyboard shortcuts. Each control declares its keys in aria-keyshortcuts, which screen readers also announce.

const TEXT_ENTRY_SELECTOR = "select, input:not([type=checkbox], [type=radio])";

/** Format a key event in aria-keyshortcuts syntax. The Meta key counts as Control. */
function formatShortcut(event) {
  if (!event.ctrlKey && !event.metaKey) return event.key;
  return event.shiftKey ? `Control+Shift+${event.key}` : `Control+${event.key}`;
}

function handleKeyDown(event) {
  if (event.altKey) return;
  if (event.target.matches(TEXT_ENTRY_SELECTOR)) return;
  if (document.querySelector("dialog[open]")) return;

  const shortcut = CSS.escape(formatShortcut(event));
  const control = document.querySelector(`[aria-keyshortcuts~="${shortcut}" i]`);
  if (!control) return;
  event.preventDefault();
  control.click();
}

/** Click the control whose aria-keyshortcuts matches a key press, except in text fields and dialogs. */
export function enableKeyboardShortcuts() {
  document.addEventListener("keydown", handleKeyDown);
}
