//! General HTTP clients, each with a TLS stack or a trust store of its own.

use crate::site::Site;

const POLICY: &str = r#"
    [credentials.web]
    from = { env = "SECRET" }
    guest_env = "TOKEN"

    [[egress]]
    host = "web.test"
    allow = ["GET /**", "POST /echo"]
    deny = ["* /private/**"]
    credential = "web"
"#;

fn with_web(test: impl FnOnce(&Site)) {
    Site::test("web", &["web.test"], POLICY, test);
}

#[test]
fn curl_works_over_both_versions_of_http_and_is_told_of_refusals() {
    with_web(|site| {
        let script = r#"head -c 300000 /dev/urandom >sent
            for version in --http1.1 --http2; do
                each="-sS $version -w %{http_version}:%{http_code}\n"
                curl $each -L https://web.test/moved \
                    --next $each -o back --data-binary @sent https://web.test/echo \
                    --next $each -o token --compressed --oauth2-bearer "$TOKEN" https://web.test/token \
                    --next $each -o refusal https://web.test/private/file
                cmp sent back
                test "$(cat token)" = "Bearer $TOKEN"
                grep -q /private/ refusal
            done"#;
        let expected = ["1.1", "2"].map(|v| format!("hello\n{v}:200\n{v}:200\n{v}:200\n{v}:403\n"));
        assert_eq!(site.sh(script), expected.concat());
        let allowed = ["GET /moved", "GET /hello", "POST /echo", "GET /token"];
        assert_eq!(site.seen(), allowed.repeat(2));
        assert_eq!(site.user.events("http.request").len(), 10);
        assert_eq!(site.user.events("credential.use").len(), 2);
    });
}

#[test]
fn python_accepts_the_certificate_under_strict_checks() {
    with_web(|site| assert_eq!(site.python("strict"), "hello\n"));
}

#[test]
fn node_fetches_over_both_versions_of_http() {
    with_web(|site| {
        let script = r#"node -e '
            fetch("https://web.test/hello").then(response => response.text()).then(text => {
                process.stdout.write(text);
                const session = require("http2").connect("https://web.test");
                session.request({ ":path": "/hello" }).on("end", () => session.close()).pipe(process.stdout);
            })'"#;
        assert_eq!(site.sh(script), "hello\nhello\n");
    });
}

/// A JRE has no compiler, but keytool fetches a CRL with Java's ordinary, verifying client.
#[test]
fn java_trusts_the_certificate() {
    with_web(|site| {
        site.sh("keytool -printcrl -file https://web.test/empty");
        assert_eq!(site.seen(), ["GET /empty"]);
    });
}
