//! Whether a run keeps its evidence, and what does not count as any.

use serde::{Deserialize, Serialize};

use crate::Host;
use crate::host::HostPattern;

/// How the paths of the usual APIs for models end, in lower case.
const MODEL_PATHS: [&str; 10] = [
    "/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/api/chat",
    "/api/generate",
    "/converse",
    "/converse-stream",
    "/invoke-with-response-stream",
    ":generatecontent",
    ":streamgeneratecontent",
];
/// How much of a reply is looked at for the marks of a model.
const SNIFF_LIMIT: usize = 4096;

/// The terms on which a run keeps its task, its material and its output.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capture {
    /// The hosts of which every reply is a model's.
    pub models: Vec<HostPattern>,
}

impl Capture {
    /// Whether this answer to a request for `path` is a model's, and so no material.
    pub fn is_model_reply(&self, host: &Host, method: &str, path: &str, body: &[u8]) -> bool {
        let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy().to_lowercase();
        let path = path.trim_end_matches('/');
        let start = body.iter().take(SNIFF_LIMIT).filter(|byte| !byte.is_ascii_whitespace());
        let start = String::from_utf8_lossy(&Vec::from_iter(start.copied())).into_owned();
        let has = |marks: &[&str]| marks.iter().any(|mark| start.contains(mark));
        let is_alike = MODEL_PATHS.iter().any(|end| path.ends_with(end))
            || has(&[r#""role":"assistant""#, r#""role":"model""#])
            // Services for messages to people have this path too.
            || path.ends_with("/v1/messages") && has(&[r#""content"#, r#""type":"error""#]);
        self.models.iter().any(|own| own.matches(host)) || method == "POST" && is_alike
    }
}

#[cfg(test)]
mod tests {
    use crate::Policy;

    #[test]
    fn a_models_reply_is_known_by_its_host_its_path_or_its_form() {
        let policy = Policy::parse("p", include_bytes!("../fixtures/v1-evidence.toml")).unwrap();
        for (request, body, expected) in [
            ("GET llm.test /", "", true),
            ("POST a.test /openai/v1/chat/completions", "", true),
            ("POST a.test /v1/chat/%63ompletions/", "", true),
            ("POST a.test /v1beta/models/g:generateContent", "", true),
            ("POST a.test /ask", r#"{"message": {"role": "assistant"}}"#, true),
            ("POST a.test /v1/messages", r#"{"content": [{"text": "x"}]}"#, true),
            ("POST a.test /v1/messages", r#"{"message_uuid": "1"}"#, false),
            ("GET a.test /docs/chat/completions", r#"{"role": "assistant"}"#, false),
            ("POST a.test /records", "{}", false),
        ] {
            let [method, host, path] = Vec::from_iter(request.split(' '))[..] else { panic!() };
            let capture = policy.capture.as_ref().unwrap();
            let host = host.parse().unwrap();
            let found = capture.is_model_reply(&host, method, path, body.as_bytes());
            assert_eq!(found, expected, "{request}");
        }
    }

    #[test]
    fn capture_is_off_unless_it_is_asked_for() {
        for text in ["", "[evidence]", "evidence.capture = 'off'"] {
            let policy = crate::tests::parse(text).unwrap();
            assert!(policy.capture.is_none(), "{text}");
        }
    }
}
