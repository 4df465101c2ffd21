//! Answers DNS queries. None leaves the guest as a packet.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::Mutex;

use casemate_protocol::egress::Request;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, PacketFlag, RCODE, ResourceRecord};

use super::broker;
use super::names::Names;
use crate::threads::lock;

/// Where init answers DNS.
pub const RESOLVER: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const TYPE_A: u16 = 1;
const LIFETIME_SECONDS: u32 = 60;

pub fn serve(socket: &UdpSocket, names: &Mutex<Names>) {
    let mut query = [0; 1500];
    loop {
        let Ok((length, client)) = socket.recv_from(&mut query) else { continue };
        if let Some((request, answer)) = answer(&query[..length], names) {
            // This is for the record. A denied name gets an address all the same, so that the
            // client connects and hears why it is refused.
            let _ = broker::request(&request);
            let _ = socket.send_to(&answer, client);
        } else if let Some(refusal) = not_implemented(&query[..length]) {
            let _ = socket.send_to(&refusal, client);
        }
    }
}

/// Every name has one IPv4 address, and no record of any other type.
fn answer(query: &[u8], names: &Mutex<Names>) -> Option<(Request, Vec<u8>)> {
    let query = Packet::parse(query).ok()?;
    let question = query.questions.first()?;
    let name = question.qname.to_string();
    let record_type = u16::from(question.qtype);

    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply.questions.push(question.clone());
    if record_type == TYPE_A {
        let data = RData::A(lock(names).address(&name).into());
        let record = ResourceRecord::new(question.qname.clone(), CLASS::IN, LIFETIME_SECONDS, data);
        reply.answers.push(record);
    }
    Some((Request::Query { name, record_type }, reply.build_bytes_vec_compressed().ok()?))
}

/// For a query that cannot be read, such as one of a new type. Silence would make its client wait.
fn not_implemented(query: &[u8]) -> Option<Vec<u8>> {
    let mut reply = Packet::new_reply(u16::from_be_bytes(*query.first_chunk()?));
    *reply.rcode_mut() = RCODE::NotImplemented;
    reply.build_bytes_vec().ok()
}
