"""Every lead under 1, and everything that failed to run."""

from benchmarks.report import leads
from benchmarks.report.text import device_title
from benchmarks.workloads import PEERS, POSTERIORS


def cold_losses(device, rows):
    for model in (*POSTERIORS, "logistic") if device in PEERS else ():
        found = leads.cold_lead(leads.contests(rows, model, PEERS[device]))
        if found and found[0] < 1:
            lead, peer = found
            yield {"row": f"{model}, {peer}", "in": "time from a cold start", "lead": lead or "only the peer got there"}


def loss_lines(measured):
    for device, rows in measured.items():
        for row in rows:
            for what, lead in leads.leads_of(row):
                if lead.value < 1:
                    place = {"device": device_title(device), "part": row["part"], "row": row["name"]}
                    yield place | {"in": what, "lead": lead}
        for line in cold_losses(device, [row for row in rows if row["part"] == "nuts"]):
            yield {"device": device_title(device), "part": "nuts"} | line


def failure_lines(results):
    for device, rows in results.items():
        for row in (row for row in rows if "error" in row):
            place = {"device": device_title(device), "part": row["part"], "row": row["name"]}
            yield place | {"date": row["run"]["date"][:10], "error": f"`{row['error'].replace('`', '')}`"}
