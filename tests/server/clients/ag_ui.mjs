// Drives the server with AG-UI's own client, and prints what that client made of it.
import { HttpAgent } from "@ag-ui/client";

const [url, token, prompt] = process.argv.slice(2);
const connect = () =>
  new HttpAgent({ url: `${url}/ag-ui`, threadId: "s", headers: { Authorization: `Bearer ${token}` } });

const agent = connect();
agent.addMessage({ id: "m1", role: "user", content: prompt });
await agent.runAgent();
const interrupts = structuredClone(agent.pendingInterrupts);

// A page that is reloaded during the pause finds the same question.
const paused = connect();
await paused.runAgent();

// The client edits its own copy of the call before it approves.
const call = agent.messages.flatMap((message) => message.toolCalls ?? []).at(-1);
const written = call.function.arguments;
call.function.arguments = written.replace("49", "4900");
await agent.runAgent({
  resume: interrupts.map(({ id }) => ({ interruptId: id, status: "resolved", payload: { approved: true } })),
});
agent.messages.flatMap((message) => message.toolCalls ?? []).at(-1).function.arguments = written;

agent.addMessage({ id: "m2", role: "user", content: "Thanks." });
await agent.runAgent();
const reloaded = connect();
await reloaded.runAgent();

console.log(
  JSON.stringify({
    interrupts,
    afterReload: paused.pendingInterrupts,
    left: agent.pendingInterrupts,
    messages: agent.messages,
    reloaded: reloaded.messages,
  }),
);
