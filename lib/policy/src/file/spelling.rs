//! Patterns as people copy them from an API's reference. Each gets its evident meaning, or is refused.
//!
//! Only a file is read so. The patterns in a record mean what they did when it was written.

use crate::overrides::METHODS;
use crate::pattern::RequestPattern;

pub(super) fn pattern(text: &str) -> Result<RequestPattern, String> {
    let written: RequestPattern = text.parse()?;
    let (method, target) = written.text.split_once(' ').unwrap_or_default();
    let (path, query) = target.split_once('?').map_or((target, None), |(a, b)| (a, Some(b)));
    let segments = path.split('/').map(segment).collect::<Result<Vec<_>, _>>()?;
    let parameter = |pair: &str| match pair.split_once('=') {
        Some((name, value)) if is_variable(value) => format!("{name}=*"),
        _ => pair.into(),
    };
    let query =
        query.map(|all| format!("?{}", Vec::from_iter(all.split('&').map(parameter)).join("&")));
    let meant = format!("{method} {}{}", segments.join("/"), query.unwrap_or_default());
    if meant == written.text { Ok(written) } else { meant.parse() }
}

/// A deny of a method that no server has would stop nothing, so what was meant is denied too.
pub(super) fn denials(text: &str) -> Result<Vec<RequestPattern>, String> {
    let written = pattern(text)?;
    let (method, target) = written.text.split_once(' ').unwrap_or_default();
    let is_near = |own: &&str| {
        strsim::osa_distance(own, method) == 1 || (method.len() > 2 && own.starts_with(method))
    };
    let meant = match method {
        _ if METHODS.contains(&method) => Vec::new(),
        "ALL" | "ANY" => vec!["*"],
        "READ" => vec!["GET"],
        "WRITE" => vec!["POST", "PUT", "PATCH", "DELETE"],
        _ => METHODS.into_iter().filter(is_near).collect(),
    };
    let meant = meant.iter().map(|method| format!("{method} {target}").parse());
    [Ok(written.clone())].into_iter().chain(meant).collect()
}

/// With a star for `:id`, and for each `{id}` or `<id>` in it.
fn segment(text: &str) -> Result<String, String> {
    let mut done = String::new();
    let mut rest = text;
    if let Some(name) = text.strip_prefix(':').filter(|own| own.starts_with(starts_name)) {
        done = "*".into();
        rest = name.trim_start_matches(is_in_name);
        if rest.starts_with(['*', '+', '(']) || rest.contains(".:") {
            return Err(format!("has {text}: write * for one segment, or ** for any number"));
        }
    }
    while let Some(start) = rest.find(['{', '<']) {
        let end = rest[start..].find(['}', '>']).map_or(rest.len(), |end| start + end + 1);
        let variable = &rest[start..end];
        if !is_variable(variable) || rest[..start].ends_with('$') {
            return Err(format!(
                "has {text}: write * for one segment, ** for any number, and a pattern for each alternative"
            ));
        }
        done.push_str(&rest[..start]);
        if !done.ends_with('*') {
            done.push('*');
        }
        rest = rest[end..].trim_start_matches('*');
    }
    done.push_str(rest);
    if done.contains(['[', ']', '|', '^', '}', '>']) || done.ends_with('$') || done == ".+" {
        return Err(format!(
            "has {text}, but the only wildcards are * and **: percent-encode a character that stands for itself"
        ));
    }
    Ok(done)
}

fn is_variable(text: &str) -> bool {
    let within = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let name = within('{', '}').or(within('<', '>'));
    name.is_some_and(|name| name.starts_with(starts_name) && name.chars().all(is_in_name))
}

fn starts_name(c: char) -> bool {
    c.is_ascii_alphabetic() || c == '_'
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_variable_is_a_star_and_a_custom_method_is_itself() {
        for (written, meant) in [
            ("/repos/{owner}/{repo}", "/repos/*/*"),
            ("/users/:id/keys/:key_id.json", "/users/*/keys/*.json"),
            ("/users/<id>?force={force}&a=b", "/users/*?force=*&a=b"),
            ("/v1/models/{model}:generateContent", "/v1/models/*:generateContent"),
            ("/compare/{base}...{head}", "/compare/*...*"),
            ("/{a}{b}*", "/*"),
            ("/v1/models/x:generateContent", "/v1/models/x:generateContent"),
            ("/$batch/Items(1)/%7Bid%7D/%3Aid", "/$batch/Items(1)/%7Bid%7D/%3Aid"),
        ] {
            let pattern = pattern(&format!("PURGE {written}")).unwrap();
            assert_eq!(pattern.text, format!("PURGE {meant}"));
        }
    }

    #[test]
    fn a_deny_of_no_method_denies_the_one_that_was_meant() {
        for (written, meant) in
            [("DELTE", "DELETE /a"), ("del", "DELETE /a"), ("any", "* /a"), ("BAN", "BAN /a")]
        {
            assert_eq!(denials(&format!("{written} /a")).unwrap().pop().unwrap().text, meant);
        }
        assert_eq!(denials("LOCK /a").unwrap().len(), 1);
    }

    #[test]
    fn what_would_match_nothing_is_refused_with_the_right_spelling() {
        for (written, advice) in [
            ("GET /{a,b}", "a pattern for each"),
            ("GET /{+path}", "** for any number"),
            ("GET /{path...}", "** for any number"),
            ("GET /<path:rest>", "** for any number"),
            ("GET /:path*", "** for any number"),
            ("GET /${id}", "write *"),
            ("GET /{id", "write *"),
            ("GET /users/[0-9]+", "only wildcards"),
            ("GET /(a|b)", "only wildcards"),
            ("GET /admin$", "only wildcards"),
        ] {
            let error = pattern(written).unwrap_err();
            assert!(error.contains(advice), "{written} {error}");
        }
    }
}
