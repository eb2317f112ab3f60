-- Adds what a node has spent to the fleet's accounts of one limit. For each key it returns what the fleet's bucket
-- lacks of being full, and what the fleet's window holds.
--
-- KEYS: the buckets, and for a sliding window a ring of six quarters.
-- ARGV: the most accounts, the lag, the time that one unit takes to refill, the length of a quarter, then each key
-- and what it spent. Times are milliseconds.
--
-- A bucket is the time at which it is full again. A report tells of the past, so it is dated back by the lag:
-- otherwise a sender within the rate would be in debt whenever its reports came together.

local buckets = KEYS[1]
local capacity, lag, unit, quarter = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local time = redis.call('TIME')
local now = time[1] * 1e3 + time[2] / 1e3
local ten_years = 3650 * 86400e3

local names, spent = {}, {}
for i = 5, #ARGV, 2 do
  names[#names + 1], spent[#spent + 1] = ARGV[i], tonumber(ARGV[i + 1])
end

local function read(key, default)
  local scores = redis.call('ZMSCORE', key, unpack(names))
  for i = 1, #names do
    scores[i] = tonumber(scores[i]) or default
  end
  return scores
end

-- Over capacity, the accounts that know least go first.
local function write(key, scores, expiry)
  local members = {}
  for i = 1, #names do
    members[2 * i - 1], members[2 * i] = scores[i], names[i]
  end
  redis.call('ZADD', key, unpack(members))
  redis.call('ZREMRANGEBYRANK', key, 0, -capacity - 1)
  expiry = expiry or redis.call('ZRANGE', key, -1, -1, 'WITHSCORES')[2] + lag
  redis.call('PEXPIREAT', key, string.format('%d', math.min(expiry, now + ten_years)))
end

local answer = {}
redis.call('ZREMRANGEBYSCORE', buckets, '-inf', now - lag)
local full = read(buckets, now - lag)
for i = 1, #names do
  full[i] = full[i] + spent[i] * unit
  answer[2 * i - 1], answer[2 * i] = math.max(0, (full[i] - now) / unit), 0
end
write(buckets, full)

-- A quarter expires a whole quarter before its place in the ring comes round again.
if #KEYS > 1 then
  local current = math.floor(now / quarter)
  for age = 0, 4 do
    local key = KEYS[2 + (current - age) % 6]
    local counts = read(key, 0)
    for i = 1, #names do
      if age == 0 then
        counts[i] = counts[i] + spent[i]
      end
      answer[2 * i] = answer[2 * i] + counts[i]
    end
    if age == 0 then
      write(key, counts, (current + 5) * quarter)
    end
  end
end
return answer
