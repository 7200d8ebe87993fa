// The official JavaScript client, as a command for the conformance suite. It needs Node.js 22.
//   npm install @kubernetes/client-node
//   streamsrv conform-client -- node examples/adapters/official.cjs
const { Exec, KubeConfig } = require('@kubernetes/client-node');

const { argv, stdin, stdout, stderr } = process;
const config = new KubeConfig();
config.loadFromDefault();

// The library passes the status on as it is, so what it means is decided here.
let status = { message: 'the session ended without a status' };
function exit() {
  const code = Number(status.details?.causes?.find((c) => c.reason === 'ExitCode')?.message);
  const failed = status.status !== 'Success';
  const message = failed ? `${status.message}\n` : '';
  const done = () => process.exit(!failed ? 0 : code > 0 && code < 256 ? code : 1);
  stdout.write('', () => stderr.write(message, done));
}

new Exec(config)
  .exec('default', 'demo', 'main', argv.slice(2), stdout, stderr, stdin, false, (s) => (status = s))
  .then(
    (socket) => socket.on('close', exit),
    (error) => ((status = error), exit()),
  );
