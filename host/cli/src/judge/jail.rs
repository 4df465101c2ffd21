//! The judge's rules run in a jail, since they read text that a guest wrote.

use anyhow::{Context, Result, bail};
use casemate_judge::messages::{MODEL_REQUEST_LIMIT, ModelResponse, Reply, Request};
use casemate_judge::{Case, Judgment};
use casemate_state::Home;
use casemate_supervisor::Parser;

use super::model::Endpoint;

pub struct Judge {
    parser: Parser,
    model: Option<Endpoint>,
}

impl Judge {
    pub fn start(home: &Home, model: Option<Endpoint>) -> Result<Self> {
        let parser = Parser::judge(&home.cache())
            .context("cannot start the judge in its jail (`casemate doctor` says why)")?;
        Ok(Self { parser, model })
    }

    pub fn judge(&self, case: Case) -> Result<Judgment> {
        self.exchange(case).context("the judge's process failed")
    }

    fn exchange(&self, case: Case) -> Result<Judgment> {
        self.parser.send(&Request { case, has_model: self.model.is_some() })?;
        let mut requests = 0;
        loop {
            match (self.parser.receive()?, &self.model) {
                (Reply::Judgment(judgment), _) => return Ok(judgment),
                (Reply::AskModel(request), Some(model)) if requests < MODEL_REQUEST_LIMIT => {
                    requests += 1;
                    let response = model.complete(request).map_err(|error| format!("{error:#}"));
                    self.parser.send(&ModelResponse(response))?;
                }
                (Reply::AskModel(_), _) => bail!("it made too many requests to a model"),
            }
        }
    }
}
