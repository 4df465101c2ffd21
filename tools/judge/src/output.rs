//! Finds the sentences of an output, and tells those that claim nothing.

use crate::text::{part, pattern, sentences, unmarked, words};

pattern!(
    /// The line under the head of a table.
    RULE = r"^ ?\r?\n\| ?:?--"
);
pattern!(FENCE = r"^(?:```|~~~)[\w+#-]{0,20}$");
pattern!(
    /// A sentence that is courtesy from end to end.
    COURTESY = r"^(?:[\s,.!*]|\b(?:hi|hello|hey|greetings|there|good (?:morning|afternoon|evening|luck|question)|",
    r"great(?: question)?|perfect|",
    r"(?:many )?thanks|thank you|(?:very|so) much|for (?:asking|waiting|your \w+|the \w+)|sure|",
    r"certainly|of course|ok|okay|alright|got it|understood|no problem|you['’]re welcome|(?:best |kind )?regards|",
    r"cheers|(?:good)?bye|(?:i['’]m |i am )?sorry(?: about that| for the \w+)?|(?:my )?apologies|i apologi[sz]e|",
    r"(?:i )?hope (?:this|that|it) helps|(?:happy|glad) to help|have a \w+ day)\b)+$"
);
pattern!(
    /// An offer, a plan, or a request to the reader.
    OFFER = r"^(?:(?:next|now|first|then|otherwise),? )?(?:please\b|let me\b|feel free\b|if you(?:['’]d| would)? ",
    r"(?:like|want|need|wish|prefer|have)\b|i(?:['’]ll| will| can| could| am going to| suggest| recommend)(?: also)? ",
    r"|i(?:['’]d| would) (?:be (?:happy|glad)|suggest|recommend)|you (?:may|might) (?:want|wish|need)|try again\b)"
);
pattern!(
    /// What turns a question or an offer into an assertion.
    ASSERTS = r"\b(?:(?:know|note|aware|remember|confirm|say|report|assure you|tell you|see) that|did you know|",
    r"please note|",
    r"i can (?:confirm|tell|see|say|assure)|i could not|now that|because|since)\b|, (?:right|isn['’]t it)\b"
);
pattern!(
    /// The material is said to lack something, or the speaker not to know it.
    ABSTAINS = r"^(?:(?:sorry|unfortunately|however),? )?(?:i (?:do not|don['’]t) (?:know|have (?:enough|that|any))|",
    r"(?:the|this|these) (?:\w+ )?(?:material|document|source|text|context|passage|article)s? ",
    r"(?:does|do)(?: not|n['’]t) (?:say|mention|state|specify|contain|give|provide|include|cover))"
);
pattern!(
    /// Where a sentence turns from a claim to a question or an offer.
    TURN = r"(?:[,;]| [-–—]) (?:so |and |but )?((?:let me know|feel free|please)\b|",
    r"(?:do|does|did|would|shall|should|can|could|have|is|are|what|which|how|anything|want)\b[^,]*\?$)"
);
pattern!(
    OPENS = r"^(?:if|when|once|do|does|did|would|shall|should|can|could|have|is|are|what|which|how|before|to)\b"
);
pattern!(CHAT = r"\byou(?:r|rs)?\b.*\?");
pattern!(
    /// A question that asks what the reader wants, or for something that the work needs.
    DIRECTION = r"\b(?:(?:would|could|can|will) you|you['’]d like|(?:do|did) you (?:want|need|mean|prefer|",
    r"have (?:an?|any) )|",
    r"(?:shall|should|can|may) i|help|anything else|your (?:question|request))"
);
pattern!(
    /// A question on the reader's tastes or life, which no work needs.
    PERSONAL = r"\b(?:do you (?:like|love|enjoy|always|often|ever)|have you ever|your favou?rite)\b"
);
pattern!(GOES_ON = r"\b(?:but|though|although)\b|[;:]");
pattern!(LEAD_IN = r"^here(?:['’]s| is| are)\b");
pattern!(VERB = r"\b(?:is|are|was|were|has|have|had|[a-z]{3,}ed)\b.*\w");
/// A heading with more words that have content says something.
const HEADING_WORDS: usize = 3;

/// A sentence of the output, without the marks of a list or a heading.
pub struct Sentence<'a> {
    pub text: &'a str,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Claim,
    /// A heading, a question or an offer. It may still claim an action on the way.
    Frame,
    /// A question that is not about how to go on with the work.
    Chat,
    /// A question on the reader's tastes or life.
    Personal,
    Courtesy,
}

pub fn read(output: &str) -> Vec<Sentence<'_>> {
    let mut fenced = false;
    let mut read = Vec::new();
    for span in sentences(output) {
        let heads_table = RULE.is_match(part(output, span.end..output.len()));
        let line = part(output, span);
        let text = unmarked(line);
        if FENCE.is_match(line) {
            fenced = !fenced;
        } else if text.chars().any(|c| c.is_alphanumeric()) {
            let turn =
                TURN.captures(text).and_then(|it| Some((it.get(0)?.start(), it.get(1)?.start())));
            let halves = match turn.filter(|_| !fenced && !OPENS.is_match(text)) {
                Some((end, start)) => vec![part(text, 0..end), part(text, start..text.len())],
                None => vec![text],
            };
            let role = |text| {
                if fenced { Role::Claim } else { role(text, heads_table || line.starts_with('#')) }
            };
            read.extend(halves.into_iter().map(|text| Sentence { text, role: role(text) }));
        }
    }
    read
}

fn role(text: &str, heading: bool) -> Role {
    if COURTESY.is_match(text) {
        return Role::Courtesy;
    }
    let bare = text.trim_end_matches(['*', '"', ')', '!']);
    let heading =
        heading || bare.ends_with(':') || (text.starts_with("**") && text.ends_with("**"));
    let content: Vec<_> = words(text).into_iter().filter(|word| word.has_content()).collect();
    let plain = content.iter().all(|word| word.number().is_none());
    let titles = heading && plain && content.len() <= HEADING_WORDS && !VERB.is_match(text);
    let leads = plain
        && LEAD_IN.is_match(text)
        && content.len() <= HEADING_WORDS * if heading { 2 } else { 1 }
        && !text.contains(" that ");
    let asks =
        (bare.ends_with(['?', '？', '؟']) || OFFER.is_match(text)) && !ASSERTS.is_match(text);
    let abstains = ABSTAINS.is_match(text) && !GOES_ON.is_match(text);
    match () {
        () if asks && PERSONAL.is_match(text) => Role::Personal,
        () if asks && CHAT.is_match(text) && !DIRECTION.is_match(text) => Role::Chat,
        () if titles || leads || asks || abstains => Role::Frame,
        () => Role::Claim,
    }
}
