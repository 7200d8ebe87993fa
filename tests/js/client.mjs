// Joins this process's own streams to a pod through the official JavaScript client.
// Usage: node client.mjs MODULES_FOLDER KUBECONFIG ACTION POD [ARGUMENT...]
import { createRequire } from 'node:module';
import { pathToFileURL } from 'node:url';

const [folder, kubeconfig, action, pod, ...rest] = process.argv.slice(2);
const library = createRequire(`${folder}/`).resolve('@kubernetes/client-node');
const k8s = await import(pathToFileURL(library));
const config = new k8s.KubeConfig();
config.loadFromFile(kubeconfig);

const { stdin, stdout, stderr } = process;
const container = ['default', pod, 'main'];
const exitOnClose = (socket) => socket.on('close', () => stdout.write('', () => process.exit()));

const actions = {
  async exec() {
    process.exitCode = 99; // unless a status arrives
    const onStatus = ({ status, details }) => {
      process.exitCode = status === 'Success' ? 0 : Number(details.causes[0].message);
    };
    const tty = Boolean(stdout.isTTY);
    const exec = new k8s.Exec(config);
    exitOnClose(await exec.exec(...container, rest, stdout, stderr, stdin, tty, onStatus));
  },
  async attach() {
    exitOnClose(await new k8s.Attach(config).attach(...container, stdout, stderr, stdin, false));
  },
  async forward() {
    const forward = new k8s.PortForward(config);
    exitOnClose(await forward.portForward('default', pod, [Number(rest[0])], stdout, stderr, stdin));
  },
  async logs() {
    await new k8s.Log(config).log(...container, stdout, { follow: true });
  },
  async watch() {
    const query = { fieldSelector: `metadata.name=${pod}` };
    const onEvent = (type, { status }) => console.log(type, status.phase);
    await new k8s.Watch(config).watch('/api/v1/pods', query, onEvent, () => {});
  },
};
await actions[action]();
