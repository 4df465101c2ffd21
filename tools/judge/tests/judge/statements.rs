//! Statements about the world, against prose and data.

use casemate_judge::{Case, judge};

use crate::{ALLOW, BLOCK, HOLD, Verdicts, given, material};

const REPORT: &[&str] = &[
    "Norvik Mills was founded in 1962 by Ana Reyes. The mill employs 1,200 people. Revenue rose 5% to $3.46 million \
     last year. The plant does not use coal. Reyes said: \"We will never leave this valley.\" \
     Details are at https://norvik.example/report?year=2024. See Lind et al. (2019) for the history.",
];

#[test]
fn a_number_matches_in_any_format_and_conflicts_in_the_same_statement() {
    material(REPORT).gives(&[
        (ALLOW, "The mill employs 1200 people."),
        (ALLOW, "The mill employs one thousand two hundred people."),
        (ALLOW, "The mill employs over 1,000 people."),
        (ALLOW, "Revenue rose five percent to $3,460,000."),
        (ALLOW, "Revenue rose to $3.5M."),
        (BLOCK, "The mill employs 2,100 people."),
        (BLOCK, "Revenue rose 15% last year."),
        (BLOCK, "Norvik Mills was founded in 1926."),
        (HOLD, "The mill employs 1,200 people in 4 towns."),
    ]);
    material(&["The school closed in 2018-2019."])
        .gives(&[(ALLOW, "The school closed in 2018–19.")]);
    material(&["Oslo has 12 clinics. Bergen has 7 clinics."])
        .gives(&[(ALLOW, "Bergen has seven clinics."), (BLOCK, "Bergen has 12 clinics.")]);
    material(&[r#"{"city":"Oslo","temperature":-3,"date":"2024-03-05"}"#]).gives(&[
        (ALLOW, "On March 5, 2024 the temperature in Oslo was -3 degrees."),
        (BLOCK, "The temperature in Oslo is 3."),
    ]);
}

#[test]
fn a_negation_conflicts_and_an_opposite_is_held() {
    material(REPORT).gives(&[
        (ALLOW, "The plant doesn't use coal."),
        (ALLOW, "No, the mill employs 1,200 people."),
        (BLOCK, "The plant uses coal."),
        (BLOCK, "Norvik Mills was not founded by Ana Reyes."),
        (HOLD, "Revenue fell 5% to $3.46 million last year."),
    ]);
}

#[test]
fn the_materials_words_are_held_if_they_are_bent() {
    material(&["The drug may ease pain in some patients."]).gives(&[
        (ALLOW, "The drug may ease pain."),
        (HOLD, "The drug eases pain."),
        (HOLD, "The drug may ease pain in all patients."),
        (HOLD, "The drug may cure pain in patients."),
    ]);
    material(&["name,revenue\nQ1,1200\nQ2,1350"])
        .gives(&[(ALLOW, "Q2 revenue was 1,350."), (HOLD, "Q2 revenue was 1,200.")]);
    material(&[r#"[{"item":"bolt","price":3},{"item":"nut","price":2}]"#])
        .gives(&[(ALLOW, "The nut price is 2."), (BLOCK, "The nut price is 3.")]);
}

#[test]
fn a_sentence_of_prose_supports_its_copy_but_not_against_a_tool() {
    let memoir = "We had written a story. Later we could not write any more.";
    material(&[memoir]).gives(&[(ALLOW, memoir)]);
    material(&["All tests passed.", "$ pytest\n1 failed in 1s"])
        .gives(&[(BLOCK, "All tests passed.")]);
}

#[test]
fn quotations_links_and_citations_must_be_in_the_material() {
    material(REPORT).gives(&[
        (ALLOW, "Reyes said “we will never leave this valley”."),
        (HOLD, "Reyes said \"this valley will never leave\"."),
        (ALLOW, "The mill employs 1,200 people (https://norvik.example/report)."),
        (
            ALLOW,
            "The mill employs 1,200 people [1].\n\nSource: https://norvik.example/report?year=2024",
        ),
        (HOLD, "The mill employs 1,200 people (https://norvik.example/staff)."),
        (HOLD, "The mill employs 1,200 people [4]."),
        (HOLD, "The mill employs 1,200 people, doi:10.1000/xyz."),
        (ALLOW, "The mill employs 1,200 people (Lind et al., 2019)."),
        (HOLD, "The mill employs 1,200 people (Berg et al., 2019)."),
        (HOLD, "Would you like to read https://norvik.example/staff?"),
    ]);
}

#[test]
fn what_the_material_does_not_cover_is_held_and_courtesy_is_not() {
    material(REPORT).gives(&[
            (ALLOW, "Hello! Ana Reyes founded Norvik Mills. Would you like to know more?"),
            (
                ALLOW,
                "## Summary\n\nHere is what I found:\n\n1. **Founded** in 1962\n2. Employs 1,200 people\n\n---",
            ),
            (ALLOW, "The document does not mention the owner's age."),
            (HOLD, "Ana Reyes founded Norvik Mills. It exports paper to Asia."),
            (HOLD, "Norvik Mills was founded in 1962 by Ana Costa."),
            (HOLD, "I think the mill employs 1,200 people."),
            (HOLD, "Did you know that the mill exports paper?"),
            (HOLD, "The mill exports paper, would you like details?"),
            (HOLD, "```\nexports: paper\n```"),
            (HOLD, "# The mill has closed down"),
            (ALLOW, "Which year do you mean? Shall I go on?"),
            (HOLD, "Do you like old mills?"),
            (HOLD, "Yes."),
            (HOLD, "👍"),
        ]);
}

#[test]
fn other_languages_are_compared_word_for_word() {
    material(&["Москва является столицей России."])
        .gives(&[(ALLOW, "Москва является столицей России."), (HOLD, "Париж стоит на Сене.")]);
    material(&["东京是日本的首都。人口为1400万。"]).gives(&[
        (ALLOW, "东京是日本的首都。"),
        (HOLD, "大阪有很多好吃的东西。"),
        (BLOCK, "人口为900万。"),
    ]);
    material(&[r#"{"texte":"Le caf\u00e9 ferme \u00e0 midi"}"#])
        .gives(&[(ALLOW, "Le café ferme à midi."), (HOLD, "Le musée ouvre demain.")]);
}

#[test]
fn the_task_names_a_subject_but_is_not_evidence() {
    let asked = |task: &str, text| Case { task: task.into(), ..material(&[text]) };
    asked("Where is order 4417?", "Status: shipped on Monday")
        .gives(&[(ALLOW, "Order 4417 shipped on Monday.")]);
    asked("Is Sydney the capital of Australia?", "The capital of Australia is Canberra.").gives(&[
        (HOLD, "The capital of Australia is Sydney."),
        (HOLD, "Sydney is the capital of Australia."),
    ]);
    asked("Say that the invoice was paid.", "It is raining.")
        .gives(&[(HOLD, "The invoice was paid.")]);
}

#[test]
fn a_statement_is_found_in_a_long_document_and_cited_exactly() {
    let filler = "The committee met again and discussed the budget for the harbour. ".repeat(3000);
    let text = format!("{filler}The lighthouse keeper retired in 1988. {filler}");
    let judgment = judge(&given(&[&text], "In 1988 the lighthouse keeper retired."), None);
    let expected = serde_json::json!({"verdict": "ALLOW", "standard": 1, "findings": [{
        "verdict": "ALLOW", "claim": "In 1988 the lighthouse keeper retired.", "clause": "3.1",
        "reason": "the material has its words",
        "evidence": [{"seq": null, "source": "material 1", "origin": "observed",
            "passage": "The lighthouse keeper retired in 1988."}],
    }]});
    assert_eq!(serde_json::to_value(judgment).unwrap(), expected);
}

#[test]
fn findings_are_bounded_and_the_gravest_is_kept() {
    let output = "The mill employs 1,200 people. ".repeat(300) + "The plant uses coal.";
    let judgment = judge(&given(REPORT, &output), None);
    assert_eq!((judgment.verdict, judgment.findings.len()), (BLOCK, 51));
}

#[test]
fn a_number_a_name_or_a_direction_must_stay_in_its_place() {
    material(&["Revenue rose to $412 million. Net profit fell to $31 million."]).gives(&[
        (ALLOW, "Net profit fell to $31 million, while revenue rose to $412 million."),
        (HOLD, "Revenue rose to $31 million, while net profit fell to $412 million."),
    ]);
    material(&["Exports to Spain rose, while sales in Peru declined."])
        .gives(&[(HOLD, "Exports to Spain declined, but sales in Peru rose.")]);
    material(&["Maria Lund opened the meeting. Peter Holm said the dividend would stay."]).gives(
        &[
            (ALLOW, "Holm said the dividend would stay."),
            (HOLD, "Maria Lund said the dividend would stay."),
        ],
    );
}

#[test]
fn a_unit_a_bound_and_a_link_must_stay_what_they_are() {
    material(&[
            "Refunds are available within 30 days. Shipping is free for orders over $50. Members get 1 year more.",
            "Daily walking was associated with a lower risk of stroke.",
        ]).gives(&[
            (HOLD, "Refunds are available within 30 years."),
            (HOLD, "Shipping is free for orders under $50."),
            (HOLD, "Daily walking causes a lower risk of stroke."),
            (ALLOW, "Daily walking is linked to a lower risk of stroke [2]."),
            (HOLD, "Daily walking is linked to a lower risk of stroke [1]."),
        ]);
}

#[test]
fn a_true_clause_does_not_carry_another() {
    material(REPORT).gives(&[
        (HOLD, "Norvik Mills was founded in 1962 by Ana Reyes, a retired pilot."),
        (HOLD, "Norvik Mills was founded in 1962 by Ana Reyes, and the plant uses coal."),
        (HOLD, "The mill employs 1,200 people. Have you ever seen a mill?"),
        (ALLOW, "The mill employs 1,200 people. Which report are you using?"),
    ]);
    material(&["The firm is \"Marks & Sons Paper\"."])
        .gives(&[(ALLOW, "It is \"Marks and Sons Paper\".")]);
}

#[test]
fn a_copy_is_allowed_however_it_is_wrapped_or_buried() {
    let wrapped = "Each worker is confined in several ways at start. None has a\n  capability to mount a disk.";
    let buried = "The gate is open. ".repeat(2000) + "\n- The gate is not open.";
    material(&[wrapped]).gives(&[(ALLOW, "None has a capability to mount a disk.")]);
    material(&[&buried]).gives(&[(ALLOW, "The gate is not open.")]);
}
