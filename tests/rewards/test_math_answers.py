import time

import pytest

from flatgrpo.rewards import math_answers, math_match

# Either of a pair may be the gold.
SAME = [
    ("5 million", "5000000"),
    (r"5 \text{ million}", "5,000,000"),
    (r"\$1.1 \text{ Million}", "1100000"),
    ("5 million", "5000 thousand"),
    ("5 hundred thousand", "500000"),
    ("half a million", "500000"),
    (r"\frac{1}{2} million", "500000"),
    ("1/2 million", "500000"),
    ("2 dozen eggs", "24"),
    ("a dozen", "12"),
    ("twenty-one", "21"),
    ("5k", "5000"),
    ("$5M", "5000000"),
    ("5 hundredths", "0.05"),
    ("two thirds", "2/3"),
    ("5 squared", "25"),
    ("2 pi", r"2\pi"),
    ("3 and a half", "3.5"),
    ("3 1/2", "3.5"),
    ("1e3", "1000"),
    (r"1\,000", "1{,}000"),
    ("2 xy", "2xy"),
    ("2 xy", "2yx"),
    ("2k", "k + k"),
    ("2h", r"h \cdot 2"),
    ("72 clips", "72"),
    ("72 paper clips in total", "72 clips"),
    ("40 push-ups", "40"),
    ("22 CDs", "22"),
    ("3 T-shirts", "3"),
    (r"\mathbf{\frac{1}{2}}", "0.5"),
    ("2abc", "2cba"),
    ("World War 2", "world war 2"),
    ("1 box", "1 boxes"),
    ("72 clips", r"72 \text{ Clips}"),
    (r"2 \text{ m}", "2 metres"),
    ("2 m", "2"),
    ("5kg", "5"),
    (r"5 \text{ cm}^2", "5 square centimeters"),
    (r"2\sqrt{3} \text{ cm}", r"\sqrt{12}"),
    (r"\frac{1}{2}\text{ m}", "0.5"),
    ("60 mph", "60 miles per hour"),
    (r"\$18", "18 dollars"),
    (r"30^\circ", "30 degrees"),
    (r"30^\circ", "30"),
    ("5th", "5"),
    ("x = 5 cm", "5"),
    (r"12.5\%", "12.5"),
    (r"12.5\%", "0.125"),
    ("12.5%", "1/8"),
    ("12.5 percent", r"12.50\%"),
    (r"33\frac{1}{3}\%", "1/3"),
    (r"\text{I}", "I"),
    ("(E)", "E"),
    ("B.", "b"),
    (r"\textbf{(B)}", "B"),
    (r"\textbf{(B) } 12", "B"),
    ("B) granite", "B"),
    ("B) a rock", "B"),
    (r"\text{B: granite}", "B"),
    ("B) granite", "(b) Granite"),
    ("Option B", "B"),
    ("Yes.", "YES"),
    ("**no**", "No"),
    ("True", "yes"),
    ("New York", r"\text{new york}"),
    ("Zürich", "ZÜRICH"),
    ("是", r"\text{是}"),
    ("1 or 2", "2, 1"),
    ("(1, 2)", r"\left(1,2\right)"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\begin{pmatrix}1\\2.0\end{pmatrix}"),
]
DIFFERENT = [
    *[(f"5 {tail}", "5") for tail in ("million", "millions", "thousand people", "dozen", "k", "hundredths", "squared")],
    *[(f"5 {tail}", "5") for tail in ("pi", "and a half", "or more", "at most", "factorial", "quadrillion", "万")],
    *[(rf"5 \text{{ {tail}}}", "5") for tail in ("million", "or more", "or six", "is wrong", "M", "below zero")],
    *[(f"2{tail}", "2") for tail in (" xy", " ab", " abc", " xyz", " x", "m", "h", "t", "s", " times x", "!!!x")],
    (r"5 \text{ or } 6 \text{ apples}", "5"),
    (r"\pi r^2 h", r"\pi r^2"),
    (r"\frac{1}{2} g", "0.5"),
    ("5 million", "5 billion"),
    ("72 or 73", "72"),
    ("72 or 73", "73"),
    ("2 3", "5"),
    ("1 1/2", "11/2"),
    ("not 5", "5"),
    ("not 0", "0"),
    ("more than 0", "0"),
    (r"?? \frac{1}{2}", "0.5"),
    (r"2 \text{ cm}", "2 m"),
    (r"2 \text{ cm}^2", "2 cm"),
    ("5 miles", "5 miles per hour"),
    ("5 lemons", "5 melons"),
    ("5 am", "5 p.m."),
    ("$5", "5 cents"),
    ("30°C", "30°F"),
    ("25%", "25 dollars"),
    (r"0.125\%", "12.5"),
    (r"0.125\%", r"12.5\%"),
    (r"12.5\%", "1250"),
    ("A, B", "A"),
    ("A, B", "B"),
    ("AB", "A"),
    ("B or C", "B"),
    ("(B) (C)", "B"),
    ("B) granite or C) slate", "B"),
    ("B) granite, C) slate", "B"),
    ("b) granite c) slate", "B"),
    ("B) granite", "B) slate"),
    ("B) granite", "C) granite"),
    ("not B", "B"),
    ("A dog", "A"),
    (r"\exp(1)", "E"),
    ("yes and no", "yes"),
    ("yes/no", "no"),
    ("on", "no"),
    ("True", "False"),
    ("New York", "York"),
    ("Seven Samurai", "7"),
    ("2 m g", "2"),
    ("1:10 pm", "2:20 pm"),
    ("Route 66", "Outer 66"),
    ("да", "ад"),
]
FORMS = [r"\boxed{%s}", "Some work.\n#### %s"]


@pytest.mark.parametrize(("one", "other", "score"), [(*p, 1) for p in SAME] + [(*p, 0) for p in DIFFERENT])
def test_a_pair_scores_alike_under_either_mark_and_on_either_side(one, other, score):
    for guess, gold in ((one, other), (other, one)):
        for form in FORMS:
            assert math_answers.grade(form % guess, gold, False) == score, (form % guess, gold)
            assert math_answers.grade(FORMS[0] % guess, form % gold, True) == score, (guess, form % gold)


@pytest.mark.parametrize("gold", sorted({text for pair in SAME + DIFFERENT for text in pair} | {">", "1. a"}))
def test_an_answer_equals_itself(gold):
    assert math_answers.grade(FORMS[0] % gold, gold, True) == 1
    assert math_answers.grade(gold, gold, False) == 1
    assert math_answers.grade(FORMS[1] % gold, gold, True) == 1


@pytest.mark.parametrize(
    ("text", "gold", "score"),
    [
        ("The answer is 5 million.", "5", 0),
        ("The answer is 5 million.", "5000000", 1),
        ("The answer is $5$ million.", "5", 0),
        (r"So we get $5 \text{ million}$.", "5", 0),
        ("The answer is 5.", "5 million", 0),
        ("It costs $5k", "5", 0),
        ("That is 3 and a half hours.", "3", 0),
        ("That is 3 and a half hours.", "3.5", 1),
        ("The answer is 2 pi", "2", 0),
        ("The answer is 2xy", "2", 0),
        ("The answer is 2x + 3", "2", 0),
        ("We get 2x + 3", "3", 0),
        ("The answer is $2h$", "2", 0),
        ("The answer is 5 or more", "5", 0),
        ("The answer is 72 or 73", "72", 0),
        ("She has 72 or 73", "73", 0),
        ("The answer is 72 clips, or maybe 73", "72", 0),
        ("It is between 72 and 73", "73", 0),
        ("The answer is not 5", "5", 0),
        ("It isn't 5.", "5", 0),
        ("It is at least 5.", "5", 0),
        ("So x > 5", "5", 0),
        ("It is 2 cm long.", "2 m", 0),
        ("It rose by 12.5%.", "12.5", 1),
        ("The answer is 5, not 6.", "5", 1),
        ("The answer is 3 + 4 = 7.", "7", 1),
        ("The answer is 18 because 9 * 2 = 18 and not 20.", "18", 1),
        ("She paid $5 and has **$1,800** left in her purse.", "1800", 1),
        ("She makes $18 a day at the market.", "18", 1),
        ("She has 72 clips and is happy!", "72", 1),
        (r"Hence \(x = \frac{1}{2}\).", "0.5", 1),
        ("The roots are $1$ and $2$.", "2, 1", 1),
        ("Hence\n\\[\n1 + x\n\\]", "x + 1", 1),
        ("The answer is (B).", "B", 1),
        ("The answer is B or C.", "B", 0),
        ("A rock is hard.", "A", 0),
        ("**Answer:** Yes", "yes", 1),
        ("#### Step 1\nThe answer is yes.", "yes", 1),
        ("<think>3 or 4</think>18", "18", 1),
        ("<answer> 18 </answer>", "18", 1),
        ("<think>no</think>yes", "yes", 1),
        ("The answer is 5 (million)", "5", 0),
        ("The answer is 5 to the power of 2", "5", 0),
        ("I cannot say yes", "yes", 0),
    ],
)
def test_an_unmarked_answer_counts_with_the_words_around_it(text, gold, score):
    assert math_answers.grade(text, gold, False) == score
    assert math_answers.grade(text, gold, True) == 0


@pytest.mark.parametrize(
    ("text", "gold", "lenient", "strict"),
    [
        ("#### yes", "yes", 1, 1),
        ("#### yes\nAs shown.\n#### Notes\nNone.", "yes", 1, 1),
        ("#### no\n#### yes", "yes", 1, 0),
        ("#### Paris\n#### Rome\nDone.", "Rome", 0, 0),
        ("#### Paris\n#### Rome", "Paris", 0, 0),
        ("#### Step 1\nThink.\n#### Paris", "Paris", 1, 1),
        ("#### Step 1\n\\boxed{Paris}\n#### Done", "Paris", 1, 1),
        ("#### A. Setup\nThink.\n\\boxed{B}", "B", 1, 1),
        ("#### 5\n#### 5 or more", "5", 0, 0),
        (r"\boxed{\sqrt{-1}}", "I", 0, 0),
        (r"\boxed{granite}", "B) granite", 1, 1),
        (r"\boxed{\text{Area} = 12}", "12", 1, 1),
        (r"\boxed{2 + \boxed{5}}", "5", 0, 0),
        (r"\boxed{5} million", "5", 0, 0),
        (r"$\boxed{5}$ million people", "5000000", 1, 1),
        (r"\boxed{5} is the answer, or so I think", "5", 1, 1),
        (r"\boxed{}", "4", 0, 0),
        (r"\boxed{N/A}", r"\text{n/a}", None, None),
        (r"\boxed{}", r"\boxed{}", None, None),
        (r"\boxed{???}", "???", None, None),
        (r"#### \frac{1}{", r"\frac{1}{", None, None),
        (r"\boxed{\frac}", r"\frac", None, None),
    ],
)
def test_marks_and_headings(text, gold, lenient, strict):
    assert [math_answers.grade(text, gold, mode) for mode in (False, True)] == [lenient, strict]


@pytest.mark.parametrize(
    "piece", ["1", "1,", "1 ", "a ", " ", "\n", "$", "$ ", r"\(", r"\text{", "#### a\n", "answer is "]
)
def test_a_long_completion_takes_little_time(piece):
    long, start = piece * (50000 // len(piece)), time.process_time()
    for text in (long, "#### " + long, FORMS[0] % long):
        assert math_answers.grade(text, "7", False) == math_answers.grade(text, "yes", False) == 0
    assert time.process_time() - start < math_answers.CPU_SECONDS


def test_the_reward_gives_the_same_scores():
    texts = [r"\boxed{5 million}", r"\boxed{72 clips}", "#### yes", "#### no"]
    assert math_match(texts, [5, "72 clips", True, "N/A"]) == [0, 1, 1, None]
