// Each protocol's own client meets a sign-in, and then goes on as the manual says.
import { HttpAgent } from "@ag-ui/client";

const [url, tenant, prompt] = process.argv.slice(2);
const headersOf = (user) => ({ Authorization: `Bearer ${tenant}:${user}:` });

// It goes to the app, to the provider and back. Only the app gets the user's credentials.
async function signIn(link, headers) {
  for (const sent of [headers, {}, headers]) {
    link = (await fetch(link, { headers: sent, redirect: "manual" })).headers.get("location");
  }
}

async function withAgUi(headers) {
  const agent = new HttpAgent({ url: `${url}/ag-ui`, threadId: "s", headers });
  agent.addMessage({ id: "m1", role: "user", content: prompt });
  await agent.runAgent();
  const [{ id, metadata }] = agent.pendingInterrupts;
  await signIn(metadata.ciel.sign_in_url, headers);
  await agent.runAgent({ resume: [{ interruptId: id, status: "resolved" }] });
  return agent.messages.slice(1).map((message) => message.content);
}

async function withAiSdk(module, headers) {
  const ai = await import(module);
  const state = {
    status: "ready",
    messages: [],
    pushMessage: (message) => (state.messages = [...state.messages, message]),
    replaceMessage: (index, message) => (state.messages = state.messages.with(index, message)),
    snapshot: (value) => structuredClone(value),
  };
  const transport = new ai.DefaultChatTransport({ api: `${url}/ai-sdk`, headers });
  const chat = new (class extends ai.AbstractChat {})({ id: "s", state, transport, onError: console.error });
  await chat.sendMessage({ text: prompt });
  await signIn(chat.lastMessage.parts.at(-1).data.sign_in_url, headers);
  await chat.resumeStream();
  const parts = chat.messages.slice(1).flatMap((message) => message.parts);
  return parts.map((part) => part.text ?? part.output ?? part.data?.status).filter(Boolean);
}

const seen = { agUi: await withAgUi(headersOf("ana")) };
for (const module of ["ai6", "ai7"]) seen[module] = await withAiSdk(module, headersOf(module));
console.log(JSON.stringify(seen));
