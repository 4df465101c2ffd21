//! The worked example of docs/guides/getting-started.md, against a mock of its model.

use std::fs;

use casemate_tests::{Run, Server, User, isolated, setting};
use serde_json::json;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/coding");
const KEY: &str = "the-key-that-stays-on-the-host";
const FIXED: &str = "def add(a, b):\n    return a + b\n";
const TEST: &str = "import unittest, calc
class Add(unittest.TestCase):
    def test(self): self.assertEqual(calc.add(2, 3), 5)";

#[test]
fn a_coding_agent_fixes_a_checkout_with_a_brokered_key() {
    isolated(|| {
        let model = Server::answering(|head, _| {
            let reply =
                json!({"choices": [{"message": {"content": format!("```python\n{FIXED}```")}}]});
            (if head.contains(KEY) { 200 } else { 401 }, reply.to_string().into())
        });
        let user = User::new();
        let policy = fs::read_to_string(format!("{EXAMPLE}/policy.toml"));
        let route =
            format!("host = 'api.openai.com'\nallow = []\nconnect_to = '127.0.0.1:{}'", model.port);
        user.file("p.toml", format!("{}[[egress]]\n{route}", policy.unwrap()));

        user.file("project/calc.py", FIXED.replace('+', "-"));
        user.file("project/test_calc.py", TEST);

        let image = setting("CASEMATE_TEST_IMAGE");
        let agent = format!("{EXAMPLE}/agent.py:/agent.py:ro");
        let mut run = user.command(&["run", "--name", "fix", "--image", &image, "--share", &agent]);
        run.args("--policy p.toml --credential openai --share ./project:/work -w /work".split(' '));
        run.args(["-e", "OPENAI_BASE_URL=http://api.openai.com:443/v1", "--task", "Fix add"]);
        run.args(["--", "python3", "/agent.py", "calc.py", "Fix add"]).env("OPENAI_API_KEY", KEY);
        assert_eq!(run.run().text(0), "I updated calc.py.\n");
        assert_eq!(user.read("project/calc.py"), FIXED);
        let report = user.casemate(&["report", "fix"]).text(0);
        assert!(report.contains("Its output: ALLOW"), "{report}");
        assert!(report.contains("/work/calc.py"), "{report}");
    });
}
