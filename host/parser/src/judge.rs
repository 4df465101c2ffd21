//! Judges cases. A model is asked through the parent, which has the network and the key.

use std::io::{self, ErrorKind, Write};

use casemate_judge::Model;
use casemate_judge::messages::{ModelResponse, Reply, Request};
use casemate_protocol::frame;
use serde_json::Value;

struct ParentsModel;

pub fn serve() -> io::Result<()> {
    while let Some(Request { case, has_model }) = frame::read(io::stdin())? {
        let model = has_model.then_some(&ParentsModel as &dyn Model);
        send(&Reply::Judgment(casemate_judge::judge(&case.without_colours(), model)))?;
    }
    Ok(())
}

impl Model for ParentsModel {
    fn complete(&self, request: &Value) -> Result<String, String> {
        let ask = || {
            send(&Reply::AskModel(serde_json::from_value(request.clone())?))?;
            frame::read(io::stdin())?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))
        };
        let ModelResponse(response) = ask().map_err(|error| error.to_string())?;
        response
    }
}

fn send(reply: &Reply) -> io::Result<()> {
    frame::write(io::stdout(), reply)?;
    io::stdout().flush()
}
