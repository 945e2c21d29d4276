"""Uses a client generated from the OpenAPI document, on a fleet whose branch B1 has an alarm."""

import os

from vsup_client import AuthenticatedClient
from vsup_client.api.default import acknowledge, enroll, list_branches, revoke
from vsup_client.models import AcknowledgeBody, EnrollBody, ErrorKind

client = AuthenticatedClient(
    os.environ["URL"], os.environ["TOKEN"], raise_on_unexpected_status=True
)

issued = enroll.sync(client=client, body=EnrollBody(name="B2", chassis_id="SN-B2"))
assert issued.management_ip in issued.snapshot, issued

first = list_branches.sync(client=client, limit=1)
second = list_branches.sync(client=client, limit=1, cursor=first.next_)
assert [item.branch for item in first.items + second.items] == ["B1", "B2"]
assert second.next_ is None, second

done = acknowledge.sync("B1", client=client, body=AcknowledgeBody(note="T-7"))
assert done.acknowledged == ["branch-in-maintenance-mode"], done
assert list_branches.sync(client=client).items[0].ack.note == "T-7"

assert revoke.sync("B2", client=client).revoked == "B2"
assert list_branches.sync(client=client, revoked=True).items[0].id == issued.id
assert revoke.sync("B3", client=client).kind == ErrorKind.NOT_FOUND
