// Answers a click in the browser, as the kernel may not read it until a running cell has ended.
// When it does, it takes over the class (what_if_buttons.py), and later removes it. buttons.css shows it.
document.addEventListener(
  "click",
  (event) => {
    const button = event.target.closest?.(".nbg-live :is(.nbg-stop, :is(.nbg-offers, .nbg-more-row, .nbg-edit) > button)");
    if (!button) return;
    if (button.matches(".nbg-waiting:not(.nbg-stop)")) event.stopPropagation(); // it has been asked for already
    button.classList.add("nbg-waiting");
  },
  { capture: true },
);
