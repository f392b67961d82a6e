// Drives the server with the class behind the AI SDK's useChat, and prints what it made of it.
const [module, url, token, prompt] = process.argv.slice(2);
const ai = await import(module);
const headers = { Authorization: `Bearer ${token}` };

class Chat extends ai.AbstractChat {}

function connect(messages, onFinish) {
  const state = {
    status: "ready",
    messages,
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    popMessage: () => (state.messages = state.messages.slice(0, -1)),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
    snapshot: (value) => structuredClone(value),
  };
  return new Chat({
    id: "s",
    state,
    transport: new ai.DefaultChatTransport({ api: `${url}/ai-sdk`, headers }),
    sendAutomaticallyWhen: ai.lastAssistantMessageIsCompleteWithApprovalResponses,
    onFinish,
    onError: (error) => {
      throw error;
    },
  });
}

async function reload() {
  const stored = await (await fetch(`${url}/ai-sdk/s/messages`, { headers })).json();
  const chat = connect(await ai.validateUIMessages({ messages: stored }));
  await chat.resumeStream();
  return chat.messages;
}

let onFinish = () => {};
const chat = connect([], () => onFinish());
await chat.sendMessage({ text: prompt });
const asked = chat.lastMessage.parts.at(-1);
const paused = structuredClone(chat.lastMessage);
const afterReload = (await reload()).at(-1);

// The client edits its own copy of the call before it approves.
asked.input.cents = 4900;
const finished = new Promise((resolve) => (onFinish = resolve));
await chat.addToolApprovalResponse({ id: asked.approval.id, approved: true });
await finished;
await new Promise((resolve) => setTimeout(resolve));

await chat.sendMessage({ text: "Thanks." });
console.log(JSON.stringify({ paused, afterReload, messages: chat.messages, reloaded: await reload() }));
