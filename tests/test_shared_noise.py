"""Shared noise against servers that misbehave, and parties that die."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from studies import Killed, ask, conduct, content, export, history, killed_at, sent, site_of
from typer.testing import CliRunner

import declearn_torchdata as dt
from declearn_torchdata.cli.main import app
from declearn_torchdata.errors import DataError, FederationError, OptionError, PrivacyError
from declearn_torchdata.privacy.core import curator
from declearn_torchdata.privacy.core.budget import Code
from declearn_torchdata.privacy.core.curator import Step
from declearn_torchdata.privacy.core.masks import unmasked
from declearn_torchdata.privacy.core.queries import Count, Histogram
from declearn_torchdata.privacy.core.rows import Cohort
from declearn_torchdata.privacy.core.sums import GRID
from declearn_torchdata.study import messages
from declearn_torchdata.study.definition import Study
from declearn_torchdata.study.file import study_of
from declearn_torchdata.study.keys import make_key, read_keyring
from declearn_torchdata.study.messages import Open, Release, Reply, Request
from declearn_torchdata.study.progress import Progress

SITES = ["a", "b", "c", "d"]
EMPTY = Histogram("x.age", np.linspace(200, 300, 3000))  # all but its first bin is pure noise
TABLE_ONE = {"analysis": {"one": {"kind": "describe"}}}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shared(honest=3, more=None, **options):
    table = content(sites=SITES, more=more, **options)
    table["privacy"]["honest_sites"] = honest
    for site in SITES:
        if not Path(f"{site}.key").exists():
            make_key(site, Path(f"{site}.key"))
    public = {site: json.loads(Path(f"{site}.key").read_text())["public"] for site in SITES}
    return table | {"keys": public}


def start(study, name, persons=50, **options):
    keyring = read_keyring(study, name, Path(f"{name}.key"))
    return site_of(study, export(persons, SITES.index(name)), name, keyring=keyring, **options)


class Server:
    """It asks whatever it likes."""

    def __init__(self, **options):
        self.study = study_of(shared(**options))
        self.sites = {name: start(self.study, name) for name in SITES}
        self.tags = {name: ask(site, Open()).tag for name, site in self.sites.items()}

    def body(self, names=SITES, number=1, share=0.01, query=EMPTY):
        return Release(Step(number, share), query, tuple((n, self.tags[n]) for n in names))

    def replies(self, body, names=SITES):
        return [ask(self.sites[name], body).values for name in names]


def is_garbage(replies):
    """Whether their sum fails its check, and is spread over all of an int64."""
    total = np.sum(replies, axis=0)
    return unmasked(replies) is None and np.median(np.abs(total.astype(float))) > 2**61


@pytest.mark.parametrize(("names", "honest_in"), [("abcd", 3), ("abd", 2), ("bc", 1)])
def test_the_honest_sites_alone_add_one_curators_noise(names, honest_in):
    server = Server()
    total = unmasked(server.replies(server.body(names), names)) / GRID
    curators = 0.01**-0.5 / server.study.mu
    assert total[1:].std() == pytest.approx(curators * (len(names) / honest_in) ** 0.5, rel=0.05)
    logged = np.array([sent(name)[-1]["under_mask"] for name in names])
    np.testing.assert_allclose(logged.sum(axis=0), total, atol=1e-6)
    assert logged[:honest_in, 1:].sum(axis=0).std() == pytest.approx(curators, rel=0.05)


def test_the_log_shows_what_left():
    server = Server()
    assert server.replies(server.body(), "a")[0].tolist() == sent("a")[-1]["masked"]


def test_a_withheld_reply_hides_the_rest_and_cannot_be_filled_from_another_roster():
    server = Server()
    whole = server.replies(server.body())
    assert is_garbage(whole[:1]) and is_garbage(whole[:3])
    fewer = server.replies(server.body("abc"), "abc")
    assert is_garbage([whole[0], -fewer[0]]) and is_garbage([*fewer, whole[3]])
    first, second = (np.array(message["under_mask"][1:]) for message in sent("a")[-2:])
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.08
    assert sent("a")[-1]["left"] == pytest.approx(0.98)


@pytest.mark.parametrize(
    "other",
    [
        {"query": Histogram("x.age", EMPTY.edges + 1e-9)},
        {"query": Histogram("x.marker", EMPTY.edges)},
        {"share": 0.9},
        {"number": 2},
        {"names": "abc"},
    ],
)
def test_sites_that_are_told_different_things_give_garbage(other):
    server = Server()
    replies = server.replies(server.body(**other), "a") + server.replies(server.body(), "bcd")
    assert is_garbage(replies)


@pytest.mark.parametrize("change", [{"side": "trained"}, {"max_rows": 2}])
def test_every_part_of_a_step_is_under_the_masks(change):
    server = Server()
    other = Release(Step(1, 0.01, **change), EMPTY, server.body().roster)
    assert is_garbage(server.replies(other, "a") + server.replies(server.body(), "bcd"))


@pytest.mark.parametrize("names", ["a", "aab", "aaaa", "ba", "bcd", "abz", ""])
def test_a_false_roster_is_refused_for_free(names):
    server = Server()
    server.tags["z"] = "00"
    assert ask(server.sites["a"], server.body(names)).refusal == Code.BAD_REQUEST
    assert dt.Ledger("a.json").spent().epsilon == 0


def test_a_replayed_step_gives_the_same_bytes_in_any_order():
    server = Server()
    first = server.replies(server.body(number=1), "a")[0]
    server.replies(server.body(number=2), "a")
    server.sites["a"] = start(server.study, "a")
    assert (server.replies(server.body(number=1), "a")[0] == first).all()


def test_another_run_has_other_masks():
    server = Server()
    site = start(server.study, "a", ledger=Path("other.json"))
    server.tags["a"] = ask(site, Open(), run=8).tag
    assert is_garbage(
        [ask(site, server.body(), run=8).values, *server.replies(server.body(), "bcd")]
    )


def test_a_site_restored_from_a_backup_never_puts_two_vectors_under_one_mask():
    server = Server()
    shutil.copy("a.json", "backup")
    first = server.replies(server.body(), "a")[0]
    shutil.copy("backup", "a.json")
    assert (ask(start(server.study, "a"), server.body()).values == first).all()
    shutil.copy("backup", "a.json")
    grown = start(server.study, "a", persons=51)
    assert ask(grown, server.body()).refusal == Code.CHANGED_MACHINE
    server.tags["a"] = ask(grown := start(server.study, "a", persons=51), Open()).tag
    assert is_garbage([first, -ask(grown, server.body()).values])


def test_a_site_with_a_swapped_key_in_its_file_gives_garbage():
    server, table = Server(), shared()
    table["keys"]["b"] = make_key("b", Path("forged.key")).split('"')[1]
    site = start(study_of(table), "a", ledger=Path("other.json"))
    server.tags["a"] = ask(site, Open()).tag
    assert is_garbage([ask(site, server.body()).values, *server.replies(server.body(), "bcd")])


def test_a_sum_that_could_overflow_is_refused(monkeypatch):
    server = Server(epsilon=0.01)
    monkeypatch.setattr(curator, "_HALF_ROOM", 2**24)
    assert ask(server.sites["a"], server.body(share=1e-7)).refusal == Code.BAD_REQUEST
    monkeypatch.setattr(curator, "_HALF_ROOM", 100)
    assert ask(site := start(server.study, "b"), Open()).refusal
    assert isinstance(site.error, DataError)


def handlers_of(study, persons=150):
    return {name: start(study, name, persons).handle for name in SITES}


def when_shared(handle, nth, act):
    """Have `act` stand in for the nth reply to a shared sum."""
    seen = []

    def changed(request):
        if getattr(messages.decode(request, Request).body, "roster", None):
            seen.append(request)
            if len(seen) == nth:
                return act(request)
        return handle(request)

    return changed


def shares_paid(site):
    paid = {str(m.get("masked") or m["sums"]): m["share"] for m in sent(site) if "share" in m}
    return list(paid.values())


def test_a_corrupt_total_is_never_a_result_and_costs_nothing():
    study = study_of(shared(more=TABLE_ONE))
    handlers = handlers_of(study)

    def flipped(request, handle=handlers["b"]):
        reply = messages.decode(handle(request), Reply)
        values = reply.values.copy()
        values[0] ^= 1 << 40
        return messages.encode(dataclasses.replace(reply, values=values))

    handlers["b"] = when_shared(handlers["b"], 2, flipped)
    with pytest.raises(FederationError, match="do not add up"):
        conduct(study, handlers)
    assert not Path("run/results").exists()
    conduct(study, handlers)
    assert sum(shares_paid("a")) == pytest.approx(1)


@pytest.mark.parametrize(("owner", "method"), [(Progress, "save"), (curator.Keyring, "masked")])
def test_a_killed_party_loses_nothing(monkeypatch, owner, method):
    study, calls = study_of(shared(more=TABLE_ONE, min_sites=3)), iter(range(1000))
    for _ in range(2):
        with killed_at(monkeypatch, owner, method, lambda *_: next(calls) % 11 == 10):
            conduct(study, handlers_of(study))
    conduct(study, handlers_of(study))
    assert [sum(shares_paid(site)) for site in SITES] == pytest.approx([0.975] * 4)


@pytest.mark.parametrize("planned", [True, False])
def test_a_drop_out_costs_one_small_sum_and_the_study_ends_within_its_epsilon(planned):
    study = study_of(shared(more=TABLE_ONE, min_sites=3 if planned else 4))
    handlers = handlers_of(study)

    def dies(_):
        del handlers["d"]
        raise Killed

    handlers["d"] = when_shared(handlers["d"], 3, dies)
    with pytest.raises(Killed):
        conduct(study, handlers)
    if not planned:
        with pytest.raises(FederationError, match="'d' gave no reply"):
            conduct(study, handlers)
        study = study_of(shared(more=TABLE_ONE, min_sites=3))
    with pytest.warns(UserWarning, match="did not reach"):
        run = conduct(study, handlers)
    paid = shares_paid("a")
    assert 0.99 < sum(paid) <= 1 + 1e-9 and (max(paid) <= 0.025) == planned
    assert "lack some or all replies of d" in " ".join(history()["notes"]["one"])
    persons = run.results["one"].query("measure == 'persons'").iloc[0]
    assert persons.low < 450 < persons.high


def test_a_site_that_came_back_stands_in_for_the_next_that_drops_out():
    study = study_of(shared(more=TABLE_ONE, min_sites=3))
    handlers = handlers_of(study)
    failed = messages.encode(Reply(refusal=Code.FAILED))
    handlers["d"] = when_shared(handlers["d"], 2, lambda _: failed)
    handlers["c"] = when_shared(handlers["c"], 6, lambda _: failed)
    conduct(study, handlers)
    rosters = ["".join(message["roster"]) for message in sent("a") if "roster" in message]
    assert list(dict.fromkeys(rosters)) == ["abcd", "abc", "abd"]
    assert sum(shares_paid("a")) <= 1 + 1e-9


def test_a_persons_rows_are_added_in_one_order_however_the_export_is_sorted():
    values, persons = np.array([1e16, 1, -1e16, 1, 5]), np.array([0, 0, 0, 0, 1])
    totals = set()
    for order in map(list, itertools.permutations(range(5))):
        (cohort := Cohort({"x": values[order]}, persons[order], "pq")).hold_out(0, b"")
        totals.add((rows := cohort.side("all")).by_person(rows.numbers(["x"])).tobytes())
    assert len(totals) == 1


@pytest.mark.parametrize("other", [{"epsilon": 1.0}, {"honest": 2}, {"held_out": 0.5}])
def test_a_run_of_another_study_under_the_same_short_name_is_refused(monkeypatch, other):
    monkeypatch.setattr(Study, "run_name", lambda *_: "collided")
    server = Server()
    server.replies(server.body(), "a")
    assert ask(start(study_of(shared(**other)), "a"), Open()).refusal


def test_results_by_site_keep_their_own_noise():
    tables = {"all": {"kind": "describe"}, "each": {"kind": "describe", "by": "site"}}
    table = shared(more={"analysis": tables})
    del table["keys"]
    Path("study.toml").write_text(tomli_w.dumps(table))
    dt.run_study("study.toml", {site: export(150) for site in SITES}, "run")
    masked = ["masked" in m for m in sent("run/sites/a") if m["kind"] == "summary"]
    assert masked == [True, True, False, False]


def test_the_ledger_has_both_epsilons_and_a_site_can_cap_both():
    server = Server()
    ask(server.sites["a"], server.body(share=1, query=Count()))
    found = json.loads(CliRunner().invoke(app, ["ledger", "a.json", "--json"]).stdout)
    assert (found["epsilon"], found["epsilon_alone"]) == pytest.approx((3, 5.65), abs=0.03)
    with pytest.raises(PrivacyError, match="own noise alone"):
        start(server.study, "b", max_epsilon_alone=5)
    again = start(server.study, "a", max_epsilon=10, max_epsilon_alone=6, new_run=True)
    assert ask(again, Open(), run=8).refusal == Code.OVER_CAP


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda keys: keys.pop("c"), "needs a key for 'c'"),
        (lambda keys: keys.update(c=keys["b"].upper()), "same key"),
        (lambda k: k.update(c=k["b"][:62] + f"{int(k['b'][62:], 16) | 128:x}"), "same key"),
        (lambda keys: keys.update(c="00" * 32), "no key from keygen"),
        (lambda keys: keys.update(c="..."), "no key from keygen"),
        (lambda keys: keys.update(a=keys["b"], b=keys["a"]), "not the key that"),
        (lambda keys: keys.update(z=keys["b"]), "is no site"),
    ],
)
def test_a_wrong_key_is_refused_at_once(change, words):
    change((table := shared())["keys"])
    with pytest.raises(OptionError, match=words):
        start(study_of(table), "a")


def test_keygen_prints_a_line_and_never_replaces_a_key():
    words = ["keygen", "--name", "st luc", "--out", "new.key"]
    line, secret = CliRunner().invoke(app, words).stdout, Path("new.key").read_text()
    assert line == f'"st luc" = "{json.loads(secret)["public"]}"\n'
    assert CliRunner().invoke(app, words).exit_code == 1
    assert Path("new.key").read_text() == secret and Path("new.key").stat().st_mode & 0o77 == 0


@pytest.mark.parametrize(
    ("options", "words"), [({"honest": 4}, "below"), ({"honest": 2, "min_sites": 2}, "at least 3")]
)
def test_an_assumption_that_cannot_hold_is_refused(options, words):
    with pytest.raises(OptionError, match=words):
        study_of(shared(**options))
