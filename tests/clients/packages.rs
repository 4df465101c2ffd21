//! Package managers and git, with their default hosts and the presets made for them.

use std::path::Path;

use casemate_tests::Running;

use crate::site::Site;

#[test]
fn pip_installs_a_wheel() {
    Site::test("web", &["pypi.org", "files.pythonhosted.org"], "presets = ['pypi']", |site| {
        let script = "pip install --quiet --target . greeting && python3 -c 'import greeting'";
        assert_eq!(site.sh(script), "hello from a wheel\n");
    });
}

#[test]
fn npm_installs_a_private_scoped_package() {
    let policy = "presets = ['npm']\ncredentials.npm.from.env = 'SECRET'";
    Site::test("web", &["registry.npmjs.org"], policy, |site| {
        let script = r#"echo '//registry.npmjs.org/:_authToken=${NPM_TOKEN}' >~/.npmrc
            npm install @acme/greeting >&2
            cat node_modules/@acme/greeting/index.js"#;
        assert_eq!(site.sh(script), "// hello from npm\n");
        assert!(site.seen().contains(&"GET /@acme%2fgreeting".into()), "{:?}", site.seen());
    });
}

/// For a flat repository, apt asks for paths with `/./` in them.
#[test]
fn apt_installs_from_an_ordinary_repository_and_a_flat_one() {
    Site::test("web", &["deb.debian.org"], "presets = ['debian']", |site| {
        let script = "printf 'deb [trusted=yes] https://deb.debian.org/%s\n' \
                'debian stable main' 'debian/flat ./' >/etc/apt/sources.list
            apt-get update --error-on=any >&2
            apt-get install --yes pooled flat >&2
            cat /opt/pooled /opt/flat";
        assert_eq!(site.sh(script), "pooled\nflat\n");
    });
}

/// The commit is larger than git's buffer, so the push is chunked.
#[test]
fn git_clones_and_pushes_to_its_own_branch_with_a_token_that_it_never_holds() {
    let policy = "presets = ['github']
        credentials.github.from.env = 'SECRET'
        [[egress]]
        host = 'github.com'
        git = { repos = ['/acme/app'], push = ['work'] }
        credential = 'github'";
    Site::test("web", &["github.com"], policy, |site| {
        let git = |args: &str| {
            let args: Vec<_> = args.split(' ').collect();
            Running::start(&mut site.user.command_of(Path::new("git"), &args)).finish().text(0)
        };
        git("init --initial-branch main acme/app.git");
        site.user.file("acme/app.git/README", "hello from git\n");
        git("-C acme/app.git add README");
        git("-C acme/app.git -c user.name=a -c user.email=a@a.test commit --no-gpg-sign -m start");

        let script = r#"git clone -q "https://x-access-token:$GITHUB_TOKEN@github.com/acme/app.git" .
            head -c 1200000 /dev/urandom >work
            git add work
            git -c user.name=a -c user.email=a@a.test commit -qm work
            git push -q origin HEAD:other && exit 1
            git push -q origin HEAD:work HEAD:refs/tags/v1 && exit 1
            git push -q origin HEAD:work
            cat README
            git rev-parse HEAD"#;
        let output = site.sh(script);
        assert_eq!(output, format!("hello from git\n{}", git("-C acme/app.git rev-parse work")));
        let references = git("-C acme/app.git for-each-ref --format=%(refname)");
        assert_eq!(references, "refs/heads/main\nrefs/heads/work\n");
    });
}
