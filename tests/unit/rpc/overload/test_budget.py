import asyncio

from perdure_server.rpc.overload.budget import Budget


async def test_the_servers_own_work_is_served_in_its_turn_and_blocks_nobody_behind_it():
    budget = Budget("views", share=1, total=1)
    first = await budget.take("a caller")
    own, behind = (asyncio.create_task(budget.take(key)) for key in (None, "another caller"))
    await asyncio.sleep(0)

    first.release()
    (await asyncio.wait_for(own, 10)).release()
    assert (await asyncio.wait_for(behind, 10)).amount == 1
