//! The whole broker, between a scripted guest, a scripted supervisor and servers on loopback.

mod agents;
mod canaries;
mod connections;
mod credentials;
mod inside;
mod policy_updates;
mod requests;
mod server;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixStream as Stream;
use std::sync::mpsc;
use std::time::Duration;

use casemate_protocol::broker::{BrokeredSecret, Proxies, Secret};
use casemate_protocol::broker::{FromBroker, ToBroker};
use casemate_protocol::egress::{Reply, Request};
use casemate_record::BrokerEvent;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::Value;

use super::*;
use crate::rig::{Broker, Chunked, Events, READ_TIMEOUT, Setup, answer};

impl Broker {
    /// With TLS to `name`, trusting only the run's CA.
    fn open_tls(&self, host: &str, name: &str) -> StreamOwned<ClientConnection, Chunked> {
        let Some(Reply::Authority(pem)) = answer(&self.ask(&Request::Trust)) else { panic!() };
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap();
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
        let client = ClientConnection::new(config.into(), name.to_owned().try_into().unwrap());
        StreamOwned::new(client.unwrap(), self.open(host, 443))
    }

    fn unanswered_event(&self) -> Value {
        lock(&self.events).recv_timeout(READ_TIMEOUT.unwrap()).unwrap()
    }

    fn send(&self, message: &ToBroker<Policy>) {
        frame::write(&self.supervisor, message).unwrap();
    }

    fn message(&self) -> FromBroker<BrokerEvent> {
        lock(&self.messages).recv_timeout(READ_TIMEOUT.unwrap()).unwrap()
    }

    fn event(&self) -> Value {
        let event = self.unanswered_event();
        self.send(&ToBroker::Recorded(1));
        event
    }

    fn resolved(&self) -> Vec<String> {
        lock(&self.resolver.names).clone()
    }
}

impl Events {
    /// Passes over those of other kinds.
    fn next(&self, kind: &str) -> Value {
        let mut events =
            std::iter::repeat_with(|| self.0.recv_timeout(READ_TIMEOUT.unwrap()).unwrap());
        events.find(|event| event["kind"] == kind).unwrap()
    }
}
