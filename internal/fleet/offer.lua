-- Merges records into the fleet's bans, announces those that change, and returns how many found no room.
--
-- KEYS: the bans, the news, and the times to keep the operators' and the automatic records until.
-- ARGV: the most records of each kind, the length of the news, then the name and the value of each record.

local bans, news = KEYS[1], KEYS[2]
local keeps = { tag = KEYS[3], rule = KEYS[4] }
local capacity, news_length = tonumber(ARGV[1]), ARGV[2]
local time = redis.call('TIME')
local now = time[1] * 1e6 + time[2]

for _, key in pairs(keeps) do
  local ended = redis.call('ZRANGEBYSCORE', key, '-inf', now, 'LIMIT', 0, 1000)
  if #ended > 0 then
    redis.call('HDEL', bans, unpack(ended))
    redis.call('ZREM', key, unpack(ended))
  end
end

local function parse(value)
  return string.match(value, '^(%d+) (%d+) (.*)$')
end

local refused = 0
for i = 3, #ARGV, 2 do
  local name = ARGV[i]
  local key = keeps[string.match(name, '^%a+')]
  local version, keep, terms = parse(ARGV[i + 1])
  local old = redis.call('HGET', bans, name)
  local old_version, old_keep, old_terms = parse(old or '')
  if old_version and tonumber(old_version) >= tonumber(version) then
    version, terms = old_version, old_terms
  end
  if old_keep and tonumber(old_keep) > tonumber(keep) then
    keep = old_keep
  end

  local value = version .. ' ' .. keep .. ' ' .. terms
  if value ~= old and tonumber(keep) > now then
    if old or redis.call('ZCARD', key) < capacity then
      redis.call('HSET', bans, name, value)
      redis.call('ZADD', key, keep, name)
      redis.call('XADD', news, 'MAXLEN', '~', news_length, '*', 'name', name, 'value', value)
    else
      refused = refused + 1
    end
  end
end
return refused
