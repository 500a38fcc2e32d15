// A page's single state object, which only actions change.

/**
 * An action is a pure function (state, ...args) that returns the fields to change.
 * Listeners are called synchronously after each action, with (state, previousState, action).
 * An action that a listener dispatches runs after all listeners have seen the current one.
 */
function createStore(initialState) {
  let state = initialState;
  const listeners = [];
  const actionQueue = [];

  function runAction({ action, args }) {
    const previousState = state;
    state = { ...state, ...action(state, ...args) };
    for (const listener of listeners) listener(state, previousState, action);
  }

  function dispatch(action, ...args) {
    actionQueue.push({ action, args });
    if (actionQueue.length > 1) return;
    try {
      for (const queuedAction of actionQueue) runAction(queuedAction);
    } finally {
      actionQueue.length = 0;
    }
  }

  return { getState: () => state, subscribe: (listener) => listeners.push(listener), dispatch };
}
