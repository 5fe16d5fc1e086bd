"""The prompts that `tune` has to beat: what a competent person writes in ten minutes, after reading a few rows.

They are model-written. Each prompt and each model was chosen before anything was tuned, and neither was changed since.
"""

from typing import Any, NamedTuple

FLAN = "google/flan-t5-base"
CHAT = "HuggingFaceTB/SmolLM2-360M-Instruct"  # for JSON, which T5 cannot write, and for arithmetic
INTENTS = [
    *("age_limit", "card_arrival", "card_delivery_estimate", "card_payment_fee_charged", "country_support"),
    *("declined_cash_withdrawal", "extra_charge_on_statement", "lost_or_stolen_card", "lost_or_stolen_phone"),
    *("top_up_by_cash_or_cheque", "transaction_charged_twice", "verify_my_identity"),
]
RATING = {
    "type": "object",
    "properties": {
        "title": {"type": ["string", "null"]},
        "rating": {"type": "integer"},
        "out_of": {"type": ["integer", "null"]},
        "unit": {"type": ["string", "null"]},
    },
    "required": ["title", "rating", "out_of", "unit"],
    "additionalProperties": False,
}


class Case(NamedTuple):
    model: str
    template: str
    parameters: dict[str, Any]
    bare: str = "{input}"  # what `tune` starts from: the columns, and no instruction


CASES = {
    "banking_intents": Case(
        FLAN,
        f"A customer wrote this to their bank: {{input}}\n\nWhich intent does it have? Options: {', '.join(INTENTS)}",
        {"choices": INTENTS, "max_new_tokens": 32},
    ),
    "snli_pairs": Case(
        FLAN,
        "Premise: {premise}\nHypothesis: {hypothesis}\n\nDoes the premise entail the hypothesis? "
        "Answer entailment, neutral or contradiction.",
        {"choices": ["contradiction", "entailment", "neutral"], "max_new_tokens": 32},
        "premise: {premise}\nhypothesis: {hypothesis}",
    ),
    "snips_ratings": Case(
        CHAT,
        "Extract the book rating from this request as JSON, with the keys title, rating, out_of and unit (points or "
        "stars). Use null for what the request does not say.\n\nRequest: {input}",
        {"json_schema": RATING, "max_new_tokens": 64},
    ),
    "disfl_questions": Case(
        FLAN,
        "The speaker corrected themselves in this question. Rewrite it as the fluent question that they meant, "
        "without the false start.\n\n{input}",
        {"max_new_tokens": 48},
    ),
    "e2e_restaurants": Case(
        FLAN,
        "Write a short description of this restaurant that mentions all of these facts.\n\n{input}",
        {"max_new_tokens": 80},
    ),
    "scitldr": Case(
        FLAN,
        "Summarize the main contribution of this paper in one sentence.\n\nAbstract: {input}",
        {"max_new_tokens": 64},
    ),
    "xquad_en": Case(
        FLAN,
        "Read the passage, and answer the question with a short phrase from it.\n\nPassage: {input}\n\n"
        "Question: {question}",
        {"max_new_tokens": 32},
        "{input}\n\nquestion: {question}",
    ),
    "svamp": Case(
        CHAT,
        "Solve this problem. Reason briefly, and end with 'The answer is' and the number.\n\n{input}",
        {"max_new_tokens": 128},
    ),
}
